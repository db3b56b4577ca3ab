"""Calls into native.cc and backward.cc."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.attention.reference import from_partial
from pallas_kernels.cpu.library import Dot, Library, as_float32, as_stored, floats, scaled_layout, stored_like
from pallas_kernels.pages import array_of, is_exact_in_bfloat16
from pallas_kernels.sequences import Sequences


def partial_attention(
    library: Library,
    q: Array,
    pool: Array,
    sequences: Sequences,
    selected: Array | None,
    *,
    scale: float,
    values: tuple[int, int],
    causal: bool,
    every: int,
) -> tuple[Array, Array]:
    in_bfloat16 = q.dtype == jnp.bfloat16 and is_exact_in_bfloat16(pool)
    out, lse = library.call(
        "attention",
        (stored_like(q.dtype, *q.shape[:2], values[1] - values[0]), floats(*q.shape[:2])),
        *as_stored(q),
        array_of(pool),
        sequences.boundaries,
        sequences.past,
        sequences.page_table,
        jnp.zeros((len(q), 0), jnp.int32) if selected is None else selected,
        *scaled_layout(pool),
        scale=float(scale),
        value_start=values[0],
        causal=causal,
        every=every,
        dot=library.instructions.bfloat16 if in_bfloat16 else Dot.FLOAT32,
    )
    return out.astype(q.dtype), lse


attention = from_partial(partial_attention)


def dense_gradients(
    library: Library,
    q: Array,
    pool: Array,
    sequences: Sequences,
    lse: Array,
    baseline: Array,
    of_out: Array,
    *,
    scale: float,
    values: tuple[int, int],
    causal: bool,
    every: int,
) -> tuple[Array, Array]:
    layout = sequences.boundaries, sequences.past, sequences.page_table
    return library.call(
        "attention_backward",
        (floats(*q.shape), floats(*pool.shape)),
        *as_stored(q),
        pool,
        *layout,
        *as_float32(lse, baseline),
        *as_stored(of_out),
        scale=float(scale),
        value_start=values[0],
        causal=causal,
        every=every,
    )
