"""Calls into native.cc."""

import jax
from jaxtyping import Array

from pallas_kernels.cpu.library import Library


def _with_width(x: Array, width: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*x.shape[:-1], width), x.dtype)


def split_channels(library: Library, x: Array, *, at: int) -> tuple[Array, Array]:
    first, second = library.call("split_channels", (_with_width(x, at), _with_width(x, x.shape[-1] - at)), x)
    return first, second


def join_channels(library: Library, first: Array, second: Array) -> Array:
    result = _with_width(first, first.shape[-1] + second.shape[-1])
    return library.call("join_channels", result, first, second)
