"""Random inputs that are the same on every machine, with NaN wherever an operator must not read."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from pallas_kernels.matmul.formats import MXFP4_GROUP, MXFP8_GROUP, NVFP4_GROUP, scale_shape
from pallas_kernels.matmul.int8_inputs import INPUT_GROUP, LARGEST_CODE

FP8_CODES = np.array([code for code in range(256) if code % 128 != 127], np.uint8)
PADDING = 3
# Each one's bits, inputs in a group (None for a whole row), dtype of scales, and whether it has zero points.
INTEGER_FORMATS = {
    "INT8 by rows": (8, None, np.float32, False),
    "INT8 in groups of 32 with zero points": (8, 32, np.float32, True),
    "INT4 in groups of 32": (4, 32, jnp.bfloat16, False),
    "INT4 in groups of 128 with zero points": (4, 128, jnp.bfloat16, True),
}


def edges(lengths: Sequence[int]) -> np.ndarray:
    return np.cumsum([0, *lengths], dtype=np.int32)


def padded(rows: np.ndarray) -> np.ndarray:
    return np.concatenate([rows, np.full((PADDING, *rows.shape[1:]), np.nan, rows.dtype)])


class Inputs:
    def __init__(self, dtype: Any) -> None:
        self.dtype, self.rng = dtype, np.random.default_rng(0)

    def float32(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)

    def normal(self, *shape: int) -> np.ndarray:
        return self.float32(*shape).astype(self.dtype)

    def unit(self, *shape: int) -> np.ndarray:
        x = self.float32(*shape)
        return (x / np.linalg.norm(x, axis=-1, keepdims=True)).astype(self.dtype)

    def integers(self, *shape: int) -> np.ndarray:
        """Draws small integers, whose scores are exact in any summation order and often tie."""
        return self.rng.integers(-3, 4, shape).astype(self.dtype)

    def weight(self, stored: str, *shape: int) -> Any:
        """Draws weights scaled so that a product is about as large as its input."""
        parts: Any
        if stored == "MXFP4":
            scale = self.rng.integers(121, 124, (*shape[:-1], shape[-1] // MXFP4_GROUP), np.uint8)
            parts = self.rng.integers(0, 256, (*shape[:-1], shape[-1] // 2), np.uint8), scale
            return pk.Mxfp4(*parts)
        if stored == "NVFP4":
            scale = self.rng.integers(96, 127, (*shape[:-1], shape[-1] // NVFP4_GROUP), np.uint8)
            codes = self.rng.integers(0, 256, (*shape[:-1], shape[-1] // 2), np.uint8)
            parts = codes, scale, self._scales((*shape[:-1], 1), 600 * shape[-1] ** 0.5)
            return pk.Nvfp4(*parts)
        if stored == "MXFP8":
            scale = self.rng.integers(115, 118, (*shape[:-1], shape[-1] // MXFP8_GROUP), np.uint8)
            parts = self.rng.choice(FP8_CODES, shape), scale
            return pk.Mxfp8(*parts)
        if stored in ("FP8", "FP8 by rows"):
            block = (128, 128) if stored == "FP8" else (1, shape[-1])
            scales = self._scales(scale_shape(shape, block), 100 * shape[-1] ** 0.5)
            parts = self.rng.choice(FP8_CODES, shape), scales, block
            return pk.Fp8(*parts)
        if stored in INTEGER_FORMATS:
            return self._integer_weight(shape, *INTEGER_FORMATS[stored])
        return (self.float32(*shape) * shape[-1] ** -0.5).astype(jnp.bfloat16)

    def _scales(self, shape: tuple[int, ...], divisor: float) -> np.ndarray:
        return ((0.5 + self.rng.random(shape)) / divisor).astype(np.float32)

    def _integer_weight(
        self, shape: tuple[int, ...], bits: int, group: int | None, scale_dtype: Any, has_zero: bool
    ) -> Any:
        (*rows, inputs), half = shape, 2 ** (bits - 1)
        packed = self.rng.integers(0, 256, (*rows, inputs * bits // 8), np.uint8)
        scale = self._scales((*rows, inputs // (group or inputs)), half * inputs**0.5).astype(scale_dtype)
        zero = self.rng.integers(-half, half, scale.shape, np.int8) if has_zero else None
        parts: Any = packed.view(np.int8) if bits == 8 else packed, scale, zero
        return pk.Int8(*parts) if bits == 8 else pk.Int4(*parts)

    def clear_of_ties(self, tokens: int, inputs: int) -> np.ndarray:
        """Draws inputs that every chip rounds to the same INT8 codes, since none is near a tie."""
        levels = self.rng.integers(-63, 64, (tokens, inputs)) + self.rng.uniform(-0.3, 0.3, (tokens, inputs))
        levels[:, ::INPUT_GROUP] = LARGEST_CODE
        return (levels * 2.0 ** -(5 + np.arange(inputs) // INPUT_GROUP)).astype(self.dtype)

    def layout(self, totals: Sequence[int], new: Sequence[int], page_size: int) -> pk.Sequences:
        """Lays sequences out on shuffled pages. Unused page table entries name a nonexistent page."""
        counts = [-(-total // page_size) for total in totals]
        table = np.full((len(totals), max(counts) + 1), 10**6)
        table[np.arange(table.shape[1]) < np.c_[counts]] = self.rng.permutation(sum(counts))
        fields = edges(new), np.subtract(totals, new), np.arange(len(new)), table
        return pk.Sequences._make(field.astype(np.int32) for field in fields)

    def pool(
        self, layout: pk.Sequences, pooling: pk.Pooling, draw: Callable[..., np.ndarray], *row: int
    ) -> np.ndarray:
        """Returns a KV cache that is NaN except in the rows of the layout's tokens."""
        table, totals = np.asarray(layout.page_table), layout.past + np.diff(layout.boundaries)
        pool = np.full((table.size, pooling.rows_per_page, *row), np.nan, self.dtype)
        for pages, total in zip(table, totals, strict=True):
            rows: Any = np.arange(total // pooling.tokens)
            nth, offset = pooling.place(rows)
            pool[pages[nth], offset] = draw(len(rows), *row)
        return pool

    def picks(self, layout: pk.Sequences, count: int, block: int) -> np.ndarray:
        """Draws unsorted selections, some of them negative or ahead of their token."""
        totals = np.repeat(layout.past + np.diff(layout.boundaries), np.diff(layout.boundaries))
        choices = [np.arange(-2, max(count, total // block + 1)).clip(-1) for total in totals]
        rows = [self.rng.permutation(each)[:count] for each in choices]
        return np.array(rows + PADDING * [np.full(count, -1)], np.int32)
