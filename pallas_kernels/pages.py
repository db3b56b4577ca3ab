"""Pools of pages, `[pages, page_size, ...]`, with one row per cached token.

A BF16 pool is best kept as its bits, in `uint16`: on a CPU, XLA copies a whole BF16 array to write
one row of it. Rows that no sequence has written are never used, so a pool need not be cleared.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from pallas_kernels.cpu.library import fastest_library
from pallas_kernels.sequences import Sequences

Pool = Shaped[Array, "pages page_size *row"]


def reserving_is_free() -> bool:
    """Whether `reserve` takes memory only as it is written."""
    return jax.default_backend() == "cpu" and fastest_library() is not None


def reserve(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An array of unspecified contents."""
    return _reserver(shape, jnp.dtype(dtype))() if reserving_is_free() else jnp.zeros(shape, dtype)


@functools.lru_cache(maxsize=64)
def _reserver(shape: tuple[int, ...], dtype: DTypeLike) -> Callable[[], Array]:
    library = fastest_library()
    assert library is not None
    return jax.jit(lambda: library.call("reserve", jax.ShapeDtypeStruct(shape, dtype)))


def require_pool(name: str, pool: Pool) -> None:
    if pool.dtype not in (jnp.float32, jnp.bfloat16, jnp.uint16):
        raise ValueError(f"{name} is {pool.dtype}; a pool is float32, bfloat16 or its bits in uint16")


def write_rows(pool: Pool, rows: Float[Array, "tokens *row"], sequences: Sequences) -> Pool:
    """Stores each token's row at its position. In place, if the pool was donated."""
    sequence, position = sequences.locate(len(rows))
    pages, page_size = pool.shape[:2]
    page = jnp.where(position < 0, pages, sequences.page_table[sequence, position // page_size])
    if pool.dtype == jnp.uint16:
        rows = lax.bitcast_convert_type(rows.astype(jnp.bfloat16), jnp.uint16)
    return pool.at[page, position % page_size].set(rows.astype(pool.dtype), mode="drop")


def read_rows(
    pool: Pool,
    sequences: Sequences,
    sequence: Int[Array, "*#shape"],
    positions: Int[Array, "*shape"],
    wanted: Bool[Array, "*shape"],
) -> Float[Array, "..."]:
    """The rows at `positions` in float32, and zeros where they are not `wanted`."""
    page_size = pool.shape[1]
    rows = pool[sequences.page_table[sequence, positions // page_size], positions % page_size]
    if pool.dtype == jnp.uint16:
        rows = lax.bitcast_convert_type(rows, jnp.bfloat16)
    return jnp.where(wanted.reshape(wanted.shape + (1,) * (pool.ndim - 2)), rows.astype(jnp.float32), 0)


def addressable(pool: Pool, sequences: Sequences) -> int:
    """The positions that a page table can name."""
    return sequences.page_table.shape[1] * pool.shape[1]
