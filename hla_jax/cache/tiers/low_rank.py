"""Stores offloaded pages as two low-rank factors. This changes results."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from hla_jax.cache.tiers.cold_pages import ColdPages, Rows, Tiers, stored_layout
from hla_jax.cache.tiers.counts import TierCounts
from hla_jax.cache.tiers.residency import Items
from pallas_kernels.pages import array_of, as_stored, in_float32, pool_of

_ROWS_AT_ONCE = 1024


def factor_dtype(pool_dtype: Any) -> np.dtype:
    return np.dtype(np.float32 if pool_dtype == jnp.float32 else jnp.bfloat16)


def factor_bytes(page_shape: tuple[int, ...], pool_dtype: Any) -> int:
    """Returns the bytes that each unit of rank takes, for a page with values of this shape."""
    return (page_shape[0] + math.prod(page_shape[1:])) * factor_dtype(pool_dtype).itemsize


class LowRankPages:
    """A `ColdPages` in which a page is exact until it is full, and then keeps its largest singular values."""

    def __init__(
        self, pages: int, shape: tuple[int, ...], dtype: Any, tiers: Tiers, counts: TierCounts
    ) -> None:
        assert tiers.cold_rank
        self._values, self._pool_dtype, self._rank = shape, dtype, tiers.cold_rank
        self._shape, self._dtype = stored_layout(shape, dtype)
        both = 1, self._rank, shape[0] + math.prod(shape[1:])
        self._factors = ColdPages(pages, both, factor_dtype(dtype), tiers, counts)
        self._unfinished: dict[int, np.ndarray] = {}

    def read(self, rows: Items) -> Rows:
        size, out = self._shape[0], np.empty((len(rows), *self._shape[1:]), self._dtype)
        pages, offsets = np.divmod(rows, size)
        is_whole = np.isin(pages, list(self._unfinished))
        for page in np.unique(pages[is_whole]).tolist():
            out[pages == page] = self._unfinished[page][offsets[pages == page]]
        others = np.flatnonzero(~is_whole)
        for some in (others[start : start + _ROWS_AT_ONCE] for start in range(0, len(others), _ROWS_AT_ONCE)):
            factors = self._factors.read(pages[some]).astype(np.float32, copy=False)
            product = factors[np.arange(len(some)), :, offsets[some]][:, None] @ factors[..., size:]
            out[some] = array_of(as_stored(product.reshape(-1, *self._values[1:]), self._pool_dtype))
        return out

    def write(self, rows: Items, values: Rows) -> None:
        size = self._shape[0]
        pages, offsets = np.divmod(rows, size)
        for page in np.unique(pages).tolist():
            own = pages == page
            if offsets[own].min() == 0:
                self._unfinished[page] = np.zeros(self._shape, self._dtype)
            elif page not in self._unfinished:  # a request that filled it was cancelled
                self._unfinished[page] = self.read(page * size + np.arange(size))
            self._unfinished[page][offsets[own]] = values[own]
            if offsets[own].max() == size - 1:
                self._factors.write(np.array([page]), self._factored(self._unfinished.pop(page))[None])

    def note_selected(self, rows: Items) -> None:
        self._factors.note_selected(rows // self._shape[0])

    def _factored(self, page: np.ndarray) -> np.ndarray:
        matrix = in_float32(pool_of(page, self._pool_dtype)).reshape(len(page), -1)
        finite = np.nan_to_num(matrix, nan=0, posinf=0, neginf=0).astype(np.float64)
        left = np.linalg.eigh(finite @ finite.T)[1][:, -self._rank :].T
        return np.concatenate([left, left @ matrix], axis=1).astype(factor_dtype(self._pool_dtype))
