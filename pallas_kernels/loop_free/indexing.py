"""Rules for reading and writing at indices. No gather is given an index outside its operand."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

_LONGEST_CONSTANT = 256
_MODES = lax.GatherScatterMode


def _counting(count: int) -> Array:
    if count <= _LONGEST_CONSTANT:
        return jnp.asarray(np.arange(count, dtype=np.int32))
    starts = _counting(-(-count // _LONGEST_CONSTANT)) * _LONGEST_CONSTANT
    return (starts[:, None] + _counting(_LONGEST_CONSTANT)).ravel()[:count]


def _iota(*, dtype: Any, shape: tuple[int, ...], dimension: int, **_: Any) -> Array:
    return lax.broadcast_in_dim(_counting(shape[dimension]).astype(dtype), shape, (dimension,))


def _along(axis: int, x: Array, vector: Array) -> Array:
    return lax.broadcast_in_dim(vector, x.shape, (axis,))


def _pad(x: Array, value: Array, *, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    if any(min(before, after) < 0 or between for before, after, between in padding_config):
        return NotImplemented
    for axis, (before, after, _) in enumerate(padding_config):
        ends = [jnp.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), value) for n in (before, after)]
        x = jnp.concatenate([part for part in (ends[0], x, ends[1]) if part.shape[axis]] or [x], axis)
    return x


def _gather(
    x: Array,
    indices: Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: tuple[int, ...],
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> Array:
    """StableHLO's gather clamps its indices, but the plugin need not be trusted to."""
    last = np.array(
        [x.shape[axis] - slice_sizes[axis] for axis in dimension_numbers.start_index_map], np.int32
    )
    indices = indices.astype(jnp.int32)
    clamped = jnp.clip(indices, 0, last)
    out = lax.gather(x, clamped, dimension_numbers, slice_sizes, mode=_MODES.PROMISE_IN_BOUNDS)
    if mode != _MODES.FILL_OR_DROP:
        return out
    batch_axes = [axis for axis in range(out.ndim) if axis not in dimension_numbers.offset_dims]
    inside = lax.broadcast_in_dim((clamped == indices).all(axis=-1), out.shape, batch_axes)
    return jnp.where(inside, out, jnp.array(fill_value, out.dtype))


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: tuple[int, ...]) -> Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size < x.shape[axis]:
            x = jnp.take(x, jnp.clip(start, 0, x.shape[axis] - size) + jnp.arange(size), axis, mode="clip")
    return x


def _dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    inside = jnp.ones(x.shape, bool)
    for axis, (start, size) in enumerate(zip(starts, update.shape, strict=True)):
        if size < x.shape[axis]:
            offset = jnp.arange(x.shape[axis]) - jnp.clip(start, 0, x.shape[axis] - size)
            inside &= _along(axis, x, (offset >= 0) & (offset < size))
            update = update if size == 1 else jnp.take(update, offset, axis, mode="clip")
    return jnp.where(inside, update, x)


def _scatter(
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: Any,
) -> Array:
    """Only for whole rows, named along the leading axes. Each row of `x` looks for its update."""
    depth, batch = indices.shape[-1], indices.ndim - 1
    leading, row = x.shape[:depth], x.shape[depth:]
    of_rows = lax.ScatterDimensionNumbers(tuple(range(batch, updates.ndim)), *[tuple(range(depth))] * 2)
    if dimension_numbers != of_rows or updates.shape[batch:] != row or mode == _MODES.CLIP:
        return NotImplemented
    indices, updates = indices.reshape(-1, depth), updates.reshape(-1, *row)
    inside = ((indices >= 0) & (indices < np.array(leading, np.int32))).all(axis=1)
    place = sum(indices[:, axis] * math.prod(leading[axis + 1 :]) for axis in range(depth))
    writes = inside & (place == jnp.arange(math.prod(leading))[:, None])
    source = jnp.where(writes, jnp.arange(len(indices)), -1).max(axis=1).reshape(leading)
    return jnp.where((source >= 0).reshape(leading + (1,) * len(row)), updates[source], x)


RULES: dict[str, Callable[..., Any]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "scatter": _scatter,
}
