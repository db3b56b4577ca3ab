"""Attention over tiles of queries. Sparse gathers the selected rows, and dense uses an online softmax."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.arithmetic import einsum
from pallas_kernels.attention.reference import MASKED, attend, from_partial, positions_of
from pallas_kernels.loops import Loop, Tile, over_tiles
from pallas_kernels.pages import max_rows, read_rows
from pallas_kernels.sequences import Sequences

SPARSE_QUERIES, DENSE_QUERIES, KEYS = 16, 64, 256


def partial_attention(
    loop: Loop,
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
    def one_tile(tile: Tile, outs: tuple[Array, Array]) -> tuple[Array, Array]:
        own = last_rows_of(tile, sequences, causal, every)
        if selected is None:
            query = tile.take(q).astype(jnp.float32) * scale
            out, lse = _dense(loop, query, own, pool, sequences, tile.sequence, values)
        else:
            picks = tile.take(selected)
            visible = (picks >= 0) & (picks <= own)
            rows = read_rows(pool, sequences, tile.sequence, picks, visible)
            each_token = jax.vmap(functools.partial(attend, scale=scale, values=values))
            out, lse = each_token(tile.take(q), rows, visible)
        return tile.put(outs[0], out), tile.put(outs[1], lse)

    size = DENSE_QUERIES if selected is None else SPARSE_QUERIES
    return over_tiles(loop, sequences.boundaries, len(q), size, one_tile, initial_outputs(q, values))


def last_rows_of(tile: Tile, sequences: Sequences, causal: bool, every: int) -> Array:
    """Returns a column with the last row that each of a tile's tokens sees, or -1 if it sees none."""
    own = sequences.past[tile.sequence] + tile.offsets
    own = jnp.where(tile.real, own if causal else sequences.last_positions()[tile.sequence], -1)[:, None]
    return (own + 1) // every - 1


def initial_outputs(q: Array, values: tuple[int, int]) -> tuple[Array, Array]:
    out = jnp.zeros((*q.shape[:2], values[1] - values[0]), q.dtype)
    return out, jnp.full(q.shape[:2], MASKED, jnp.float32)


attention = from_partial(partial_attention)


def block_attention(
    loop: Loop, q: Array, pool: Array, sequences: Sequences, selected: Array, *, block: int, **options: Any
) -> Array:
    return attention(loop, q, pool, sequences, positions_of(selected, block), **options)


def _dense(
    loop: Loop,
    q: Array,
    own: Array,
    pool: Array,
    sequences: Sequences,
    sequence: Array,
    values: tuple[int, int],
) -> tuple[Array, Array]:
    tokens, heads, key = q.shape
    q = q.reshape(tokens, pool.shape[2], -1, key)
    most = max_rows(pool, sequences)
    block = min(KEYS, most)

    def absorb(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, sums = carry
        positions = index * block + jnp.arange(block)
        rows = read_rows(pool, sequences, sequence, positions, positions <= own.max())
        scores = einsum("tghd,sgd->tghs", q, rows[..., :key])
        scores = jnp.where((positions <= own)[:, None, None], scores, 2 * MASKED)
        higher = lax.stop_gradient(jnp.maximum(peak, scores.max(axis=-1, keepdims=True)))
        weights, shrink = jnp.exp(scores - higher), jnp.exp(peak - higher)
        sums = sums * shrink + einsum("tghs,sgv->tghv", weights, rows[..., slice(*values)])
        return higher, total * shrink + weights.sum(axis=-1, keepdims=True), sums

    zeros = jnp.zeros((*q.shape[:3], 1), jnp.float32)
    start = zeros + MASKED, zeros, jnp.zeros((*q.shape[:3], values[1] - values[0]), jnp.float32)
    peak, total, sums = loop(own.max() // block + 1, -(-most // block), absorb, start)
    total = jnp.where(total == 0, 1, total)  # a token that sees nothing gives zeros
    return (sums / total).reshape(tokens, heads, -1), (peak + jnp.log(total)).reshape(tokens, heads)
