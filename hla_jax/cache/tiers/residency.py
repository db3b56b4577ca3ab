"""Tracks which items a tier holds, and chooses which to evict."""

import numpy as np
from jaxtyping import Bool, Int

Items = Int[np.ndarray, " items"]
_RANKED_AHEAD = 16  # one sort queues a further 1/16 of the places for eviction
_PREFETCH_LIFETIME = 2  # admissions: that of the step's new rows, and then that of its selection


def distinct(items: Int[np.ndarray, "*shape"]) -> Items:
    """Like `np.unique` without -1, but several times as fast for a few thousand items."""
    ordered = np.sort(items, axis=None)
    is_first = ordered >= 0
    is_first[1:] &= ordered[1:] != ordered[:-1]
    return ordered[is_first]


class Residency:
    """Evicts first the item with the highest

        time since its last use / (1 + its selections) / (1 + log(1 + its page's selections))

    or, unless `by_importance`, simply the least recently used. An item is a page, or a row of one.
    A page's count alone would keep the idle neighbours of a popular row. Unused prefetches go first.
    """

    def __init__(self, capacity: int, pages: int, per_page: int, by_importance: bool) -> None:
        self.capacity, self._per_page, self._by_importance = capacity, per_page, by_importance
        # Each item's place plus one, so that untouched memory means "absent". Item -1 is never present.
        self._places = np.zeros(pages * per_page + 1, np.int32)
        self._selections = np.zeros((pages + 1, per_page), np.int32)
        self._page_selections, self._prefetched = np.zeros(pages + 1, np.int32), np.zeros(capacity, bool)
        self._items, self._used = np.zeros(capacity, np.int32), np.zeros(capacity, np.int64)
        self._now = self._filled = self._ranked = 0
        self._eviction_queue: Items = np.zeros(0, np.int64)

    def find(self, items: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
        """Returns each item's place, or -1 if it is absent."""
        return self._places[items] - 1

    def just_admitted(self, items: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
        """Returns the places of the items that the last `admit` was given, and -1 for the rest."""
        places = self.find(items)
        return np.where(self._used[places] == self._now, places, -1)

    def admit(
        self, items: Items, prefetched: bool = False
    ) -> tuple[Items, Bool[np.ndarray, " items"], Items]:
        """Admits up to `capacity` distinct items. Returns (places, which were absent, evicted items)."""
        self._now += 1
        places = self.find(items)
        absent = places < 0
        present = places[~absent]
        self._used[present], self._prefetched[present] = self._now, prefetched
        if not len(incoming := items[absent]):
            return places, absent, incoming
        places[absent] = freed = self._free(len(incoming))
        evicted = self._items[freed]
        self._places[evicted], self._prefetched[freed] = 0, prefetched
        self._places[incoming], self._items[freed], self._used[freed] = freed + 1, incoming, self._now
        return places, absent, evicted

    def forget(self, items: Items) -> None:
        if len(places := (found := self.find(items))[found >= 0]):
            self._places[items], self._items[places], self._used[places] = 0, -1, 0

    def note_selected(self, items: Items) -> None:
        self._selections.ravel()[items] += 1
        self._page_selections[items // self._per_page] += 1

    def note_new(self, pages: Items) -> None:
        self._selections[pages] = self._page_selections[pages] = 0

    def _free(self, count: int) -> Items:
        if self._filled < self.capacity:
            unused = np.arange(self._filled, min(self.capacity, self._filled + count))
            self._items[unused], self._used[unused] = -1, self._now
            self._filled += len(unused)
            return unused if len(unused) == count else np.append(unused, self._free(count - len(unused)))
        evicted = self._eviction_queue[self._used[self._eviction_queue] < self._ranked]
        if len(evicted) < count:
            staleness = (self._now - self._used).astype(np.float32)
            staleness[self._prefetched & (staleness >= _PREFETCH_LIFETIME)] = np.inf
            if self._by_importance:
                staleness /= 1 + self._selections.ravel()[self._items]
                staleness /= 1 + np.log1p(self._page_selections[self._items // self._per_page])
            # Stable, so that ties leave in the same order on every machine.
            evicted = np.argsort(-staleness, kind="stable")[: count + self.capacity // _RANKED_AHEAD]
            self._ranked = self._now
        self._eviction_queue = evicted[count:]
        return evicted[:count]
