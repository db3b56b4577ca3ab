"""The exact top-k of one token's scores inside a TPU kernel, without a sort, a scatter or a cumsum.

Scores are held as ranks, integers in the same order, in squares of 128 rows of 128 positions.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.tpu import LANES
from pallas_kernels.tpu.launch import dot, iota

SQUARE = LANES * LANES
MASKED = -(2**31)
_NAN = 0x7FC00000


def ranks_of(scores: Array) -> Array:
    """Maps scores to integers in the same order. NaN is the highest, and -0 ties with 0."""
    bits = lax.bitcast_convert_type(jnp.where(scores == 0, 0.0, scores), jnp.int32)
    return jnp.where(scores != scores, _NAN, _flip_negatives(bits))


def scores_of(ranks: Array) -> Array:
    return lax.bitcast_convert_type(_flip_negatives(ranks), jnp.float32)


def _flip_negatives(bits: Array) -> Array:
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def square(nth: Array) -> Any:
    return pl.ds(pl.multiple_of(nth * LANES, LANES), LANES)


def _mask(where: Array) -> Array:
    return jnp.where(where, 1.0, 0.0)


def _sum_rows(x: Array) -> Array:
    return jnp.sum(x, axis=0, keepdims=True)


def _total(x: Array) -> Array:
    return jnp.sum(_sum_rows(x), axis=1, keepdims=True)


def _small_dot(a: Array, b: Array) -> Array:
    """Multiplies matrices of integers up to 256, which BF16 holds exactly."""
    return dot(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))


def _count_above(ranks: Any, squares: Array, bound: Array) -> Array:
    def add(nth: Array, counts: Array) -> Array:
        return counts + _mask(ranks[square(nth)] > bound)

    return _total(lax.fori_loop(0, squares, add, jnp.zeros((LANES, LANES), jnp.float32)))


def _kth_rank(ranks: Any, squares: Array, length: Array, top_k: int) -> Array:
    """Finds the k-th highest rank bit by bit. The first addition wraps round to 0."""

    def next_bit(n: Array, known: Array) -> Array:
        tried = known + (1 << 31 - n)
        return jnp.where(_count_above(ranks, squares, tried - 1) >= top_k, tried, known)

    return lax.fori_loop(0, jnp.where(length > top_k, 32, 0), next_bit, jnp.full((1, 1), MASKED, jnp.int32))


def _running_counts(marked: Array) -> tuple[Array, Array]:
    """Counts the marks up to each place within its row, and the marks in all earlier rows."""
    i, j = (iota(marked.shape, axis) for axis in range(2))
    before = jnp.sum(_small_dot(_mask(j < i), marked), axis=1, keepdims=True)
    return _small_dot(marked, _mask(i <= j)), before


def choose(ranks: Any, squares: Array, length: Array, top_k: int, ids: Any, id_ranks: Any = None) -> None:
    """Lists the best of `length` positions in `ids`, [1, top_k or more], ascending and padded with -1."""
    kth = _kth_rank(ranks, squares, length, top_k)
    slot, line = (iota((LANES, ids.shape[1]), axis).astype(jnp.float32) for axis in (1, 0))
    ids[...] = jnp.full(ids.shape, -1, jnp.int32)

    def place(nth: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (placed, ties_left), here = carry, ranks[square(nth)]
        ties = (here == kth) & (here != MASKED)
        within, before = _running_counts(_mask(ties))
        chosen = _mask((here > kth) | (ties & (within + before <= ties_left)))
        within, before = _running_counts(chosen)
        # Each slot of the list finds its row, takes that row by a product, and finds its place there.
        first = placed + before
        in_row = _mask((first <= slot) & (slot < first + jnp.sum(chosen, axis=1, keepdims=True)))
        lane = _sum_rows(_mask(_small_dot(within.T, in_row) <= _sum_rows(in_row * (slot - first))))
        found, position = _sum_rows(in_row) > 0, (_sum_rows(in_row * line) * LANES + lane).astype(jnp.int32)
        ids[...] = jnp.where(found, nth * SQUARE + position, ids[...])
        if id_ranks is not None:
            bits = jnp.zeros(ids.shape, jnp.int32)
            for shift in range(0, 32, 8):
                rows = _small_dot((here >> shift & 255).astype(jnp.float32).T, in_row)
                bits |= _sum_rows(jnp.where(line == lane, rows, 0.0)).astype(jnp.int32) << shift
            id_ranks[...] = jnp.where(found, bits, id_ranks[...])
        return placed + _total(chosen), ties_left - _total(_mask(ties))

    if id_ranks is not None:
        id_ranks[...] = jnp.zeros(ids.shape, jnp.int32)
    start = jnp.zeros((1, 1), jnp.float32), top_k - _count_above(ranks, squares, kth)
    lax.fori_loop(0, squares, place, start)
