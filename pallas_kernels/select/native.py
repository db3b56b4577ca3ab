"""Calls into native.cc."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.cpu.library import Library, as_float32, as_stored, floats, scaled_layout
from pallas_kernels.pages import Pooling, array_of
from pallas_kernels.select.reference import without_scores
from pallas_kernels.sequences import Sequences


def scored_select(
    library: Library,
    q: Array,
    weights: Array,
    keys: Array,
    sequences: Sequences,
    *,
    top_k: int,
    pooling: Pooling,
    scored: bool = True,
) -> tuple[Array, Array]:
    """Returns positions and scores. Unless `scored`, tokens that see at most `top_k` keys skip scoring."""
    result = jax.ShapeDtypeStruct((len(q), top_k), jnp.int32), floats(len(q), top_k if scored else 0)
    layout = sequences.boundaries, sequences.past, sequences.page_table
    arguments = *as_stored(q), *as_float32(weights), array_of(keys), *layout, *scaled_layout(keys)
    return library.call("select", result, *arguments, **pooling._asdict())


select = without_scores(functools.partial(scored_select, scored=False))
