"""Reference attention: one softmax per token."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.arithmetic import einsum
from pallas_kernels.pages import max_rows, read_rows
from pallas_kernels.sequences import Sequences

MASKED = -1e30  # finite, so that a token which sees nothing gets zeros and not NaN


def positions_of(blocks: Array, size: int) -> Array:
    if size == 1:
        return blocks
    there = (blocks >= 0) & (blocks < (2**31 - 1) // size)
    positions = jnp.where(there[..., None], blocks[..., None] * size + jnp.arange(size), -1)
    return positions.reshape(len(blocks), blocks.shape[1] * size)


def last_rows(sequences: Sequences, tokens: int, causal: bool, every: int) -> tuple[Array, Array]:
    """Returns each token's sequence, and its last visible row, or -1 if it sees none."""
    sequence, position = sequences.locate(tokens)
    if not causal:
        position = jnp.where(position < 0, -1, sequences.last_positions()[sequence])
    return sequence, position if every == 1 else (position + 1) // every - 1


def from_partial(partial_attention: Callable[..., tuple[Array, Array]]) -> Callable[..., Array]:
    """Builds a backend's `attention` from its `partial_attention`."""

    def attention(*arrays: Any, **options: Any) -> Array:
        return partial_attention(*arrays, every=1, **options)[0]

    return attention


def attend(
    q: Array, rows: Array, visible: Array, scale: float, values: tuple[int, int]
) -> tuple[Array, Array]:
    """Attends one token's q [heads, key] to rows [positions, key heads, width]. Masked rows must be zero."""
    heads, key = q.shape
    scores = scale * einsum("ghd,sgd->ghs", q.reshape(rows.shape[1], -1, key), rows[..., :key])
    weights, lse = softmax(jnp.where(visible, scores, MASKED))
    out = einsum("ghs,sgv->ghv", weights, rows[..., slice(*values)])
    return out.reshape(heads, -1).astype(q.dtype), lse.ravel()


def softmax(scores: Array) -> tuple[Array, Array]:
    """Returns the softmax and its log-sum-exp."""
    peak = lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    total = (weights := jnp.exp(scores - peak)).sum(axis=-1, keepdims=True)
    return weights / total, (peak + jnp.log(total))[..., 0]


def partial_attention(
    q: Array,
    pool: Array,
    sequences: Sequences,
    selected: Array | None,
    *,
    scale: float,
    values: tuple[int, int],
    causal: bool,
    every: int,
) -> tuple[Array, Array]:
    def token(row: tuple[Array, Array, Array, Array | None]) -> tuple[Array, Array]:
        query, sequence, position, picks = row
        positions = jnp.arange(max_rows(pool, sequences)) if picks is None else picks
        visible = (positions >= 0) & (positions <= position)
        return attend(query, read_rows(pool, sequences, sequence, positions, visible), visible, scale, values)

    return lax.map(token, (q, *last_rows(sequences, len(q), causal, every), selected))


attention = from_partial(partial_attention)
