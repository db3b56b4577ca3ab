"""Calls into native.cc."""

from typing import Any

import jax
from jaxtyping import Array

from pallas_kernels.cpu.library import Library, as_stored, scaled_layout, stored_like
from pallas_kernels.pages import Pool, Pooling, array_of, pool_of
from pallas_kernels.sequences import Sequences


def write_rows(library: Library, pool: Pool, rows: Array, sequences: Sequences, *, pooling: Pooling) -> Pool:
    arguments = (array := array_of(pool)), *as_stored(rows), *_layout(pool, sequences)
    result = jax.ShapeDtypeStruct(array.shape, array.dtype)
    array = library.call("write_rows", result, *arguments, aliases={0: 0}, **pooling._asdict())
    return pool_of(array, pool.dtype)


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
    arguments = (array := array_of(pool)), *as_stored(q, k, v), frequencies, *_layout(pool, sequences)
    results = jax.ShapeDtypeStruct(array.shape, array.dtype), stored_like(q.dtype, *q.shape)
    array, turned = library.call("rotate_and_cache", results, *arguments, aliases={0: 0}, scale=scale)
    return turned.astype(q.dtype), pool_of(array, pool.dtype)


def _layout(pool: Pool, sequences: Sequences) -> tuple[Any, ...]:
    return sequences.boundaries, sequences.past, sequences.page_table, *scaled_layout(pool)
