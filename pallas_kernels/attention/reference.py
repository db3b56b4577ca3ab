"""Attention as its equations read: one softmax per token."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.arithmetic import einsum
from pallas_kernels.pages import addressable, read_rows
from pallas_kernels.sequences import Sequences

HIDDEN = -1e30  # finite, so that a token which sees nothing gets zeros and not NaN


def positions_of(blocks: Array, size: int) -> Array:
    if size == 1:
        return blocks
    there = (blocks >= 0) & (blocks < (2**31 - 1) // size)
    positions = jnp.where(there[..., None], blocks[..., None] * size + jnp.arange(size), -1)
    return positions.reshape(len(blocks), blocks.shape[1] * size)


def attend(q: Array, rows: Array, visible: Array, scale: float, values: tuple[int, int]) -> Array:
    """One token's q [heads, key] over rows [positions, key heads, width], zero where not visible."""
    heads, key = q.shape
    scores = scale * einsum("ghd,sgd->ghs", q.reshape(rows.shape[1], -1, key), rows[..., :key])
    weights = jax.nn.softmax(jnp.where(visible, scores, HIDDEN), axis=-1)
    return einsum("ghs,sgv->ghv", weights, rows[..., slice(*values)]).reshape(heads, -1).astype(q.dtype)


def attention(
    q: Array,
    pool: Array,
    sequences: Sequences,
    selected: Array | None,
    *,
    scale: float,
    values: tuple[int, int],
    causal: bool,
) -> Array:
    def token(row: tuple[Array, Array, Array, Array | None]) -> Array:
        query, sequence, position, picks = row
        positions = jnp.arange(addressable(pool, sequences)) if picks is None else picks
        visible = (positions >= 0) & (positions <= position)
        return attend(query, read_rows(pool, sequences, sequence, positions, visible), visible, scale, values)

    sequence, position = sequences.locate(len(q))
    horizon = position if causal else jnp.where(position < 0, -1, sequences.last_positions()[sequence])
    return lax.map(token, (q, sequence, horizon, selected))
