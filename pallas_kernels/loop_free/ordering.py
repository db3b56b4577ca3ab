"""Sorting, running sums and the largest of many, from comparisons and sums."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from pallas_kernels.loop_free.elementwise import POWERS

MOST_RANKED = 1024
"""Up to so many values, each is compared with each."""
_BLOCK = 32
_DIGIT_BITS = 4


def _ranks(x: Shaped[Array, "*rows count"], descending: bool) -> Int[Array, "*rows count"]:
    """Each value's place after a stable sort. NaN counts as infinity."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = jnp.where(jnp.isnan(x), jnp.inf, x)
    own, other, place = x[..., None], x[..., None, :], jnp.arange(x.shape[-1])
    ahead = jnp.where(own == other, place < place[:, None], other > own if descending else other < own)
    return ahead.sum(axis=-1)


def _first_in_order(x: Array, count: int, descending: bool) -> tuple[Array, Array]:
    if x.shape[-1] > 4 * MOST_RANKED:
        return NotImplemented
    at = _ranks(x, descending)[..., None, :] == jnp.arange(count)[:, None]
    indices = jnp.where(at, jnp.arange(x.shape[-1]), 0).sum(axis=-1)
    return jnp.take_along_axis(x, indices, -1, mode="clip"), indices


def _top_k(x: Array, *, k: int, axis: int = -1, **_: Any) -> tuple[Array, Array]:
    return _first_in_order(x, k, descending=True) if axis in (-1, x.ndim - 1) else NotImplemented


def _sort(x: Array, *others: Array, dimension: int, **_: Any) -> Array:
    if others or dimension != x.ndim - 1:
        return NotImplemented
    result = _first_in_order(x, x.shape[-1], descending=False)
    return result if result is NotImplemented else result[0]


def _running_sums(x: Shaped[Array, "*rows count"]) -> Shaped[Array, "*rows count"]:
    *rows, count = x.shape
    if count <= _BLOCK:
        return jnp.where(jnp.tri(count, dtype=bool), x[..., None, :], 0).sum(axis=-1)
    within = _running_sums(
        jnp.pad(x, [(0, 0)] * len(rows) + [(0, -count % _BLOCK)]).reshape(*rows, -1, _BLOCK)
    )
    before = jnp.pad(_running_sums(within[..., :-1, -1]), [(0, 0)] * len(rows) + [(1, 0)])
    return (within + before[..., None]).reshape(*rows, -1)[..., :count]


def _greatest(holds: Callable[[Array], Array], least: Array, bits: int) -> Array:
    """The greatest of the `2**bits` integers from `least` on for which `holds`, found digit by digit.

    `holds` is given candidates along a new last axis. It must hold up to some integer, and not past it.
    """
    for shift in reversed(range(0, bits, _DIGIT_BITS)):
        steps = jnp.arange(1, 1 << min(_DIGIT_BITS, bits - shift)) * (1 << shift)
        least += holds(least[..., None] + steps).sum(axis=-1) * (1 << shift)
    return least


def _ordinals(x: Float[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Integers that order as `x` does: the bits of its size as a float32, with its sign."""
    powers, size = jnp.asarray(POWERS), jnp.abs(x)
    field = _greatest(lambda field: powers[field] <= size[..., None], jnp.zeros(x.shape, jnp.int32), 8)
    # Halves, since a division may go through a reciprocal, and that of 2^127 is subnormal.
    scaled = jnp.where(field > 127, size / 2, size * 2) * powers[jnp.where(field > 127, 255, 253) - field]
    fraction = jnp.where((field > 0) & (field < 255), (scaled - 1) * (1 << 23), 0).astype(jnp.int32)
    return jnp.where(x < 0, -1, 1) * (field * (1 << 23) + fraction)


def _largest_by_threshold(x: Float[Array, "rows count"], k: int) -> Bool[Array, "rows count"]:
    ordinals = _ordinals(x)

    def reached_by_k(threshold: Array) -> Array:
        return (ordinals[:, None] >= threshold[..., None]).sum(axis=-1) >= k

    least = jnp.where(reached_by_k(jnp.zeros((len(x), 1), jnp.int32))[:, 0], 0, jnp.iinfo(jnp.int32).min)
    threshold = _greatest(reached_by_k, least, 31)[:, None]
    above, tied = ordinals > threshold, ordinals == threshold
    return above | tied & (_running_sums(tied.astype(jnp.int32)) <= k - above.sum(axis=1, keepdims=True))


def largest(x: Float[Array, "rows count"], k: int) -> Bool[Array, "rows count"]:
    """Marks the `k` largest in each row, exactly, with ties going to the first. NaN counts as infinity."""
    if k >= x.shape[1]:
        return jnp.ones(x.shape, bool)
    if x.shape[1] <= MOST_RANKED:
        return _ranks(x, descending=True) < k
    return _largest_by_threshold(jnp.where(jnp.isnan(x), jnp.inf, x), k)


def marked_positions(marks: Bool[Array, "rows count"], k: int) -> Int[Array, "rows k"]:
    """Those of the first `k` marks in each row, ascending and padded with -1."""
    (rows, count), nth = marks.shape, jnp.arange(k)[:, None]
    seen = _running_sums(marks.astype(jnp.int32))

    def not_past_nth(lengths: Array) -> Array:
        return (
            jnp.take_along_axis(seen, lengths.reshape(rows, -1) - 1, 1, mode="clip").reshape(lengths.shape)
            <= nth
        )

    if count <= MOST_RANKED:
        positions = (seen[:, None] <= nth).sum(axis=-1)
    else:
        positions = _greatest(not_past_nth, jnp.zeros((rows, k), jnp.int32), count.bit_length())
    return jnp.where(positions < count, positions, -1)


RULES: dict[str, Callable[..., Any]] = {"sort": _sort, "top_k": _top_k}
