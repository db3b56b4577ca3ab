"""The paged KV cache: pools of `[pages, page_size, ...]`, with one row per cached token.

A BF16 pool is best kept as its bits, in `uint16`: on a CPU, XLA copies a whole BF16 array to write
one row of it. A `ScaledPool` holds FP8 or INT8 with scales for each row, and a plain `uint8` pool holds
FP8 (E4M3) without any. Rows that no sequence has written are never used, so a pool need not be cleared.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from pallas_kernels.cpu.library import fastest_library
from pallas_kernels.scaled_rows import ScaledDtype, ScaledPool
from pallas_kernels.sequences import Sequences

Pool = Shaped[Array, "pages page_size *row"] | ScaledPool
_HELD_AS_BITS = {"uint16": jnp.bfloat16, "uint8": jnp.float8_e4m3fn}
_LARGEST_FP8 = 448
AnyArray = TypeVar("AnyArray", Array, np.ndarray)


class Pooling(NamedTuple):
    """The layout of a pool with one row per `tokens` tokens. A row lies in the page of its last token."""

    tokens: int
    page_size: int
    """Tokens per page. It need not be a multiple of `tokens`."""

    @property
    def rows_per_page(self) -> int:
        return -(-self.page_size // self.tokens)

    def last_complete(self, position: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
        """The last row whose tokens all lie at or before `position`; -1 if there is none."""
        return (position + 1) // self.tokens - 1

    def place(self, row: Int[Array, "*shape"]) -> tuple[Int[Array, "*shape"], Int[Array, "*shape"]]:
        """Returns a row's index into its sequence's page table, and its offset in that page."""
        last = (row + 1) * self.tokens - 1
        return last // self.page_size, last % self.page_size // self.tokens


def checked_pooling(pool: Pool, pooling: Pooling | None) -> Pooling:
    """Checks `pooling` against the pool's shape. The default is one row per token."""
    if pooling is None:
        return Pooling(1, pool.shape[1])
    if min(pooling) < 1 or pooling.rows_per_page != pool.shape[1]:
        raise ValueError(f"pages of {pool.shape[1]} rows do not suit {pooling}")
    return pooling


def reserving_is_free() -> bool:
    """Whether `reserve` takes memory only as it is written."""
    return jax.default_backend() == "cpu" and fastest_library() is not None


def reserve(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Allocates an array with unspecified contents."""
    return _reserver(shape, jnp.dtype(dtype))() if reserving_is_free() else jnp.zeros(shape, dtype)


@functools.lru_cache(maxsize=64)
def _reserver(shape: tuple[int, ...], dtype: DTypeLike) -> Callable[[], Array]:
    library = fastest_library()
    assert library is not None
    return jax.jit(lambda: library.call("reserve", jax.ShapeDtypeStruct(shape, dtype)))


def require_pool(name: str, pool: Pool) -> None:
    if isinstance(pool, ScaledPool):
        data, wanted = pool.data, pool.dtype
        if (data.dtype, data.shape[-1]) != (wanted.codes, wanted.row_bytes):
            found = f"{name} has rows of {data.shape[-1]} in {data.dtype}"
            raise ValueError(f"{found}, but its ScaledDtype needs {wanted.row_bytes} in {wanted.codes}")
    elif pool.dtype not in (jnp.float32, jnp.bfloat16, jnp.uint16, jnp.uint8):
        raise ValueError(
            f"{name} is {pool.dtype}; a pool is float32, bfloat16 or its bits in uint16, FP8 in uint8, "
            "or a ScaledPool"
        )


def array_of(pool: Any) -> Any:
    """Returns the array that holds a pool, or some of its rows."""
    return pool.data if isinstance(pool, ScaledPool) else pool


def pool_of(array: Any, dtype: DTypeLike | ScaledDtype) -> Any:
    """Undoes `array_of`, given the pool's `dtype`."""
    return ScaledPool(array, dtype) if isinstance(dtype, ScaledDtype) else array


def is_exact_in_bfloat16(pool: Pool) -> bool:
    return pool.dtype.is_fp8 if isinstance(pool, ScaledPool) else pool.dtype != jnp.float32


def value_dtype(stored: DTypeLike) -> DTypeLike:
    """Returns the float dtype of the values in a pool of dtype `stored`."""
    return _HELD_AS_BITS.get(jnp.dtype(stored).name, stored)


def as_stored(rows: AnyArray, stored: DTypeLike | ScaledDtype) -> Any:
    """Converts rows, or their first channels, for a pool of dtype `stored`. Unscaled FP8 saturates."""
    if isinstance(stored, ScaledDtype):
        own = dataclasses.replace(stored, width=rows.shape[-1], split=min(stored.split, rows.shape[-1]))
        return ScaledPool(own.encode(rows), own)
    if jnp.dtype(stored) == jnp.uint8:
        rows = rows.clip(-_LARGEST_FP8, _LARGEST_FP8)
    return _viewed(rows.astype(value_dtype(stored)), stored)


def _viewed(rows: AnyArray, dtype: DTypeLike) -> AnyArray:
    return rows if rows.dtype == dtype else rows.view(dtype)


def write_rows(
    pool: Pool, rows: Float[Array, "tokens *row"], sequences: Sequences, pooling: Pooling | None = None
) -> Pool:
    """Writes each token's row to its position in the KV cache, in place if the pool was donated.

    With `pooling`, only the rows of tokens that end a group are stored.
    """
    pooling = checked_pooling(pool, pooling)
    sequence, position = sequences.locate(len(rows))
    nth, offset = pooling.place(position // pooling.tokens)
    stored = (position >= 0) & ((position + 1) % pooling.tokens == 0)
    page = jnp.where(stored, sequences.page_table[sequence, nth], len(pool))
    written = array_of(pool).at[page, offset].set(array_of(as_stored(rows, pool.dtype)), mode="drop")
    return pool_of(written, pool.dtype)


def read_rows(
    pool: Pool,
    sequences: Sequences,
    sequence: Int[Array, "*#shape"],
    positions: Int[Array, "*shape"],
    wanted: Bool[Array, "*shape"],
    pooling: Pooling | None = None,
) -> Float[Array, "..."]:
    """Gathers the rows at `positions` in float32, with zeros where they are not `wanted`."""
    nth, offset = checked_pooling(pool, pooling).place(positions)
    rows = pool[sequences.page_table[sequence, nth], offset]
    return jnp.where(wanted.reshape(wanted.shape + (1,) * (pool.ndim - 2)), in_float32(rows), 0)


def add_to_rows(
    pool: Float[Array, "pages page_size *row"],
    rows: Float[Array, "..."],
    sequences: Sequences,
    sequence: Int[Array, "*#shape"],
    positions: Int[Array, "*shape"],
    wanted: Bool[Array, "*shape"],
) -> Float[Array, "pages page_size *row"]:
    """Adds `rows` to those at `positions` that are `wanted`. It is the transpose of `read_rows`."""
    nth, offset = checked_pooling(pool, None).place(positions)
    page = jnp.where(wanted, sequences.page_table[sequence, nth], len(pool))
    return pool.at[page, offset].add(rows, mode="drop")


def in_float32(rows: Any) -> Any:
    """Decodes a pool, or some of its rows, to float32."""
    if isinstance(rows, ScaledPool):
        return rows.dtype.decode(rows.data)
    return _viewed(rows, value_dtype(rows.dtype)).astype(jnp.float32)


def max_rows(pool: Pool, sequences: Sequences) -> int:
    """Returns the most rows that one sequence's page table can address."""
    return sequences.page_table.shape[1] * pool.shape[1]
