"""Calls into native.cc."""

import jax
from jaxtyping import Array

from pallas_kernels.cpu.library import Library, as_stored, stored_like
from pallas_kernels.pages import Pool, Pooling
from pallas_kernels.sequences import Sequences


def write_rows(library: Library, pool: Pool, rows: Array, sequences: Sequences, *, pooling: Pooling) -> Pool:
    arguments = pool, *as_stored(rows), sequences.boundaries, sequences.past, sequences.page_table
    result = jax.ShapeDtypeStruct(pool.shape, pool.dtype)
    return library.call("write_rows", result, *arguments, aliases={0: 0}, **pooling._asdict())


def rotate_and_cache(
    library: Library,
    q: Array,
    k: Array,
    v: Array,
    frequencies: Array,
    pool: Pool,
    sequences: Sequences,
    *,
    scale: float,
) -> tuple[Array, Pool]:
    layout = sequences.boundaries, sequences.past, sequences.page_table
    results = jax.ShapeDtypeStruct(pool.shape, pool.dtype), stored_like(q.dtype, *q.shape)
    arguments = pool, *as_stored(q, k, v), frequencies, *layout
    pool, turned = library.call("rotate_and_cache", results, *arguments, aliases={0: 0}, scale=scale)
    return turned.astype(q.dtype), pool
