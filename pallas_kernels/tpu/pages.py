"""Reads a paged KV cache in a TPU kernel: in aligned pieces, copied a step ahead of their use."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from pallas_kernels.pages import Pool, Pooling, array_of, is_exact_in_bfloat16, max_rows, read_rows
from pallas_kernels.sequences import Sequences
from pallas_kernels.tpu import LANES
from pallas_kernels.tpu.tiles import rounded_up

MIN_PIECE, MAX_PIECE = 16, 256  # in rows; BF16 is laid out in tiles of up to 16
_MAX_REPACKED = 1 << 24  # values


class Pages(NamedTuple):
    rows: Float[Array, "key_heads pieces piece width"]
    table: Int[Array, "sequences each"]
    """Each sequence's pieces in order. All are inside the pool, since a stray copy halts the chip."""

    @property
    def piece(self) -> int:
        return self.rows.shape[2]


def readable_pages(
    pool: Pool, sequences: Sequences, pooling: Pooling, tokens: int, max_piece: int = MAX_PIECE
) -> Pages | None:
    """Lays out a pool `[pages, page_size, key_heads, width]` as pieces, for a step of `tokens` tokens.

    A pool is read in place if it has one key head, rows of whole lanes, pages of whole pieces, and 16 bits or
    more. Otherwise all pages in the table are copied. Returns None if that would cost far more than the step.
    """
    (_, page_size, key_heads, width), count = pool.shape, len(sequences.past)
    dtype = jnp.bfloat16 if is_exact_in_bfloat16(pool) else jnp.float32
    piece = math.gcd(page_size, max_piece)
    if (
        key_heads == 1
        and array_of(pool).dtype.itemsize > 1
        and not width % LANES
        and piece >= MIN_PIECE
        and not pooling.page_size % pooling.tokens
    ):
        parts, pages = page_size // piece, jnp.clip(sequences.page_table, 0, len(pool) - 1)
        rows = lax.bitcast_convert_type(array_of(pool), dtype).reshape(1, -1, piece, width)
        return Pages(rows, (pages[..., None] * parts + jnp.arange(parts)).reshape(count, -1))
    most = rounded_up(max_rows(pool, sequences), max_piece)
    if count * most > 2 * tokens and count * most * key_heads * rounded_up(width, LANES) > _MAX_REPACKED:
        return None
    rows = read_rows(pool, sequences, jnp.arange(count)[:, None], jnp.arange(most), jnp.array(True), pooling)
    rows = jnp.pad(rows.astype(dtype), [(0, 0)] * 3 + [(0, -width % LANES)])
    rows = jnp.moveaxis(rows, 2, 0).reshape(key_heads, -1, max_piece, rows.shape[-1])
    return Pages(rows, jnp.arange(rows.shape[1]).reshape(count, -1))


def buffers_for(pages: Pages, rows: int, piece: int | None = None) -> list[Any]:
    """Returns the double buffer and semaphores that `double_buffered` needs for steps of `rows` rows."""
    piece = piece or pages.piece
    shape = 2, rows // piece, piece, pages.rows.shape[3]
    return [pltpu.VMEM(shape, pages.rows.dtype), pltpu.SemaphoreType.DMA((2,))]


def double_buffered(
    source: Callable[[Array], Any], buffers: Any, done: Any, steps: Array, use: Callable[[Array, Any], None]
) -> None:
    """Calls `use(step, buffer)` in a double-buffered loop, while DMA fetches the next pieces, `source(n)`."""
    each = buffers.shape[1]

    def for_copies(step: Array, act: Callable[[Any], None]) -> None:
        half = step & 1

        @pl.loop(0, each)
        def one(n: Array) -> None:
            act(pltpu.make_async_copy(source(step * each + n), buffers.at[half, n], done.at[half]))

    # Step -1 only starts the first copies.
    @pl.loop(-1, steps)
    def turn(step: Array) -> None:
        pl.when(step + 1 < steps)(lambda: for_copies(step + 1, lambda copy: copy.start()))

        @pl.when(step >= 0)
        def arrived() -> None:
            for_copies(step, lambda copy: copy.wait())
            use(step, buffers.at[step & 1])


def as_scalar_rows(table: Int[Array, "rows count"], multiple: int) -> Int[Array, "rows 1 padded"]:
    """Pads and reshapes a table, so that a program can take one row into SMEM and read it in whole steps."""
    return jnp.pad(table, [(0, 0), (0, -table.shape[1] % multiple)])[:, None]
