"""Calls into native.cc."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.cpu.library import Library, as_float32, as_stored, floats, used_rows


def norm(library: Library, x: Array, gain: Array, bias: Array | None, rows: Array, *, eps: float) -> Array:
    vectors = as_stored(gain, jnp.zeros(0) if bias is None else bias)
    return library.call("norm", floats(*x.shape), *as_float32(x), *vectors, used_rows(rows), eps=float(eps))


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
) -> Array:
    arguments = *as_float32(sources), count, *as_stored(score_gain, score_weight, gain), used_rows(rows)
    return library.call("mix_norm", floats(*sources.shape[1:]), *arguments, eps=float(eps))
