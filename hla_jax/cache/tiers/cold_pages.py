"""One layer's offloaded KV cache: pages in host memory, which spill to the disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Shaped

from hla_jax.cache.tiers.counts import TierCounts
from hla_jax.cache.tiers.disk_pages import DiskPages
from hla_jax.cache.tiers.residency import Items, Residency, distinct
from hla_jax.errors import HlaError
from pallas_kernels.scaled_rows import ScaledDtype

Rows = Shaped[np.ndarray, "rows *row"]


@dataclass(frozen=True)
class Tiers:
    host_pages: int  # including the copy of what the device holds
    disk_dir: Path | None
    by_importance: bool
    prefetch: bool
    cold_rank: int | None


def stored_layout(shape: tuple[int, ...], dtype: Any) -> tuple[tuple[int, ...], Any]:
    """Returns the shape and dtype of the array that holds a pool's values, with their scales if any."""
    if isinstance(dtype, ScaledDtype):
        return (*shape[:-1], dtype.row_bytes), dtype.codes
    return shape, dtype


class ColdPages:
    """Stores rows by number: the page's number times the page size, plus the offset in the page."""

    def __init__(
        self, pages: int, shape: tuple[int, ...], dtype: Any, tiers: Tiers, counts: TierCounts
    ) -> None:
        shape, dtype = stored_layout(shape, dtype)
        self._frames = np.empty((min(pages, tiers.host_pages), *shape), dtype)
        self._page_size, self._counts = shape[0], counts
        self._disk = DiskPages(tiers.disk_dir, pages) if tiers.disk_dir and pages > tiers.host_pages else None
        if self._disk:
            self._residency = Residency(tiers.host_pages, pages, 1, tiers.by_importance)
            self._dirty = np.zeros(tiers.host_pages, bool)

    def read(self, rows: Items) -> Rows:
        counts, all_rows = self._counts, self._frames.reshape(-1, *self._frames.shape[2:])
        with counts.timing(counts.host):
            if self._disk:
                out = np.empty((len(rows), *all_rows.shape[1:]), all_rows.dtype)
                for members, frames, offsets, absent in self._page_in(rows, rows[:0]):
                    out[members] = self._frames[frames, offsets]
                    counts.host.hits -= absent
                    counts.host.misses += absent
                    counts.disk.hits += 0 if counts.failure else absent
                    counts.disk.misses += absent if counts.failure else 0
            else:
                out = all_rows.take(rows, axis=0)
        counts.host.hits += len(rows)
        counts.host.bytes_moved += out.nbytes
        return out

    def write(self, rows: Items, values: Rows) -> None:
        """Stores rows. A page whose first row is among them is new, and is not read from the disk."""
        self._counts.host.bytes_moved += values.nbytes
        if not self._disk:
            self._frames.reshape(-1, *values.shape[1:])[rows] = values
            return
        self._residency.note_new(new := rows[rows % self._page_size == 0] // self._page_size)
        for members, frames, offsets, _ in self._page_in(rows, new):
            self._frames[frames, offsets], self._dirty[frames] = values[members], True

    def note_selected(self, rows: Items) -> None:
        if self._disk:
            self._residency.note_selected(rows // self._page_size)

    def _page_in(self, rows: Items, new: Items) -> Iterator[tuple[np.ndarray, Items, Items, int]]:
        """Loads as many pages at a time as fit, and yields the row mask, frames, offsets and misses."""
        residency, (pages, offsets) = self._residency, np.divmod(rows, self._page_size)
        wanted = distinct(pages)
        wanted = wanted[np.argsort(residency.find(wanted) < 0, kind="stable")]  # use a page before it leaves
        for start in range(0, len(wanted), residency.capacity):
            group, was_absent = wanted[start : start + residency.capacity], residency.find(pages) < 0
            frames, absent, evicted = residency.admit(group)
            if len(evicted):
                self._swap(frames[absent], evicted, np.where(np.isin(group[absent], new), -1, group[absent]))
            members = (places := residency.just_admitted(pages)) >= 0
            yield members, places[members], offsets[members], int(was_absent[members].sum())

    def _swap(self, frames: Items, evicted: Items, incoming: Items) -> None:
        assert self._disk
        counts = self._counts
        with counts.timing(counts.disk):
            for frame, old, new in zip(frames.tolist(), evicted.tolist(), incoming.tolist(), strict=True):
                content, saves = self._frames[frame], old >= 0 and self._dirty[frame]
                try:
                    if saves:
                        self._disk.write(old, content)
                    if new >= 0:
                        self._disk.read(new, content)
                    counts.disk.bytes_moved += content.nbytes * (int(saves) + (new >= 0))
                except HlaError as error:
                    counts.failure, content[:] = counts.failure or error.with_traceback(None), 0
                self._dirty[frame] = False
