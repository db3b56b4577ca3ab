"""One share of a layer's KV cache in all tiers. It decides which rows move, and `TieredPool` uploads them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Int

from hla_jax.cache.tiers.cold_pages import ColdPages, Rows, Tiers
from hla_jax.cache.tiers.counts import TierCounts
from hla_jax.cache.tiers.low_rank import LowRankPages
from hla_jax.cache.tiers.residency import Items, Residency, distinct

Picks = Int[np.ndarray, "tokens picks"]


class TieredLayer:
    def __init__(
        self, pages: int, hot_pages: int, shape: tuple[int, ...], dtype: Any, tiers: Tiers, counts: TierCounts
    ) -> None:
        """`shape` is that of the share's part of a page."""
        store = LowRankPages if tiers.cold_rank else ColdPages
        self.cold = store(pages, shape, dtype, tiers, counts)
        self._hot = Residency(hot_pages * shape[0], pages, shape[0], tiers.by_importance)
        self._page_size, self._counts = shape[0], counts
        self._pending: list[tuple[Items, Items, Rows]] = []

    def write(self, rows: Items, values: Rows, hot: bool = False) -> None:
        """Stores rows. If `hot`, the last of them also go to the device, into at most half of its buffer."""
        self.cold.write(rows, values)
        self._hot.forget(rows)
        self._hot.note_new(rows[rows % self._page_size == 0] // self._page_size)
        if hot:
            last = slice(max(0, len(rows) - self._hot.capacity // 2), None)
            self._pending.append((rows[last], self._hot.admit(rows[last])[0], values[last]))

    def prefetch(self, rows: Items) -> None:
        """Fetches the rows that the device lacks, into at most a quarter of its buffer."""
        if len(absent := distinct(rows[self._hot.find(rows) < 0])[: self._hot.capacity // 4]):
            self._counts.prefetched_rows += self._fetch(absent, prefetched=True)

    def passes(self, wanted: Picks) -> Iterator[Picks]:
        """Yields, for each load of the buffer, the places of the `wanted` rows in it, and -1 for the rest."""
        rows, capacity, device = distinct(wanted), self._hot.capacity, self._counts.device
        self._hot.note_selected(rows)
        self.cold.note_selected(rows)
        if several := len(rows) > capacity:  # use a row before it leaves
            rows = rows[np.argsort(self._hot.find(rows) < 0, kind="stable")]
        for start in range(0, max(1, len(rows)), capacity):
            with self._counts.timing(device):
                misses = self._fetch(group := rows[start : start + capacity])
            device.hits, device.misses = device.hits + len(group) - misses, device.misses + misses
            yield self._hot.just_admitted(wanted) if several else self._hot.find(wanted)

    def take_pending(self) -> tuple[Items, Rows] | None:
        """Pops the buffer places and rows that have yet to be uploaded to the device."""
        pending, self._pending = self._pending, []
        if not pending:
            return None
        rows, places, values = (
            pending[0] if len(pending) == 1 else map(np.concatenate, zip(*pending, strict=True))
        )
        if not (staying := self._hot.find(rows) == places).all():
            places, values = places[staying], values[staying]
        self._counts.device.bytes_moved += values.nbytes
        return places, values

    def _fetch(self, rows: Items, prefetched: bool = False) -> int:
        places, absent, _ = self._hot.admit(rows, prefetched)
        if len(missing := rows[absent]):
            self._pending.append((missing, places[absent], self.cold.read(missing)))
        return len(missing)
