"""Calls into native.cc."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.cpu.library import Library, as_float32
from pallas_kernels.pages import Pooling
from pallas_kernels.sequences import Sequences


def select(
    library: Library,
    q: Array,
    weights: Array,
    keys: Array,
    sequences: Sequences,
    *,
    top_k: int,
    pooling: Pooling,
) -> Array:
    result = jax.ShapeDtypeStruct((len(q), top_k), jnp.int32)
    layout = sequences.boundaries, sequences.past, sequences.page_table
    return library.call("select", result, *as_float32(q, weights), keys, *layout, **pooling._asdict())
