"""Calls into native.cc."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from pallas_kernels.cpu.library import Library, as_float32, as_stored, floats, stored_like, used_rows


def norm(
    library: Library,
    x: Array,
    gain: Array,
    bias: Array | None,
    rows: Array,
    *,
    eps: float,
    gain_offset: float = 0.0,
    dtype: DTypeLike = jnp.float32,
) -> Array:
    result, arguments = stored_like(dtype, *x.shape), (*as_stored(x, gain, bias), used_rows(rows))
    return library.call("norm", result, *arguments, eps=float(eps), gain_offset=float(gain_offset))


def mix_norm(
    library: Library,
    sources: Array,
    count: Array,
    score_gain: Array,
    score_weight: Array,
    gain: Array,
    rows: Array,
    *,
    eps: float,
    dtype: DTypeLike = jnp.float32,
) -> Array:
    arguments = *as_float32(sources), count, *as_stored(score_gain, score_weight, gain), used_rows(rows)
    return library.call("mix_norm", stored_like(dtype, *sources.shape[1:]), *arguments, eps=float(eps))


def gated_sum(
    library: Library, base: Array | None, x: Array, gate: Array | None, rows: Array, *, dtype: DTypeLike
) -> Array:
    return library.call("gated_sum", stored_like(dtype, *x.shape), *as_stored(base, x, gate), used_rows(rows))


def add_to_sum(library: Library, sums: Array, index: Array, x: Array, rows: Array) -> Array:
    arguments = sums, index, *as_stored(x), used_rows(rows)
    return library.call("add_to_sum", floats(*sums.shape), *arguments, aliases={0: 0})


def finite_rows(library: Library, x: Array) -> Array:
    return library.call("finite_rows", jax.ShapeDtypeStruct((len(x),), bool), *as_stored(x))
