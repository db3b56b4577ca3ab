"""Allocates and reference-counts KV cache pages and state slots, in plain Python on the host.

Pages are logical addresses: which tier has their rows is not the block manager's concern.
"""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from hla_jax.cache.prefixes import PrefixTree
from hla_jax.cache.snapshots import Snapshot


@dataclass
class Allocation:
    """One sequence's slot and pages, which are allocated and freed as a unit."""

    slot: int
    rank: int = field(default=0, kw_only=True)  # the data-parallel rank within which the numbers count
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    state: Snapshot | None = None  # recurrent state that the first step must load into the slot
    copy_from: int | None = None  # a shared page that the first step must copy before writing to it


class BlockManager:
    """Allocates one data-parallel rank's KV cache pages and state slots. Neither is cleared on reuse.

    A page of the prefix tree that nobody holds is idle. It counts as free, and is evicted as a last resort.
    """

    def __init__(
        self, slots: int, pages: int, page_size: int, max_snapshots: int | None = None, rank: int = 0
    ) -> None:
        self.total_pages, self._page_size, self._rank = pages, page_size, rank
        self.tree = PrefixTree(max_snapshots)
        self.evicted_pages = 0
        self._slots = list(reversed(range(slots)))
        # Freed pages are reused first, so that a reserved pool touches as little memory as it can.
        self._freed = array("i")
        self._ref_counts = array("i")  # for each page that has ever been allocated
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def free_pages(self) -> int:
        return self.total_pages - len(self._ref_counts) + len(self._freed) + len(self._idle)

    @property
    def held_pages(self) -> int:
        return len(self._ref_counts) - self._ref_counts.count(0)

    @property
    def idle_pages(self) -> int:
        return len(self._idle)

    @property
    def free_slots(self) -> int:
        return len(self._slots)

    def held_among(self, pages: Sequence[int]) -> int:
        return len(pages) - sum(map(self._idle.__contains__, pages))

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)

    def open(self, tokens: int, shared: Sequence[int] = (), shared_tokens: int = 0) -> Allocation | None:
        """Allocates a slot and pages for `tokens`, or neither. The first `shared_tokens` lie in `shared`."""
        if not self._slots or self.pages_for(tokens) - len(shared) > self.free_pages:
            return None
        allocation = Allocation(self._slots.pop(), array("i", shared), rank=self._rank)
        ends_mid_page = shared_tokens % self._page_size > 0
        must_copy = ends_mid_page and (self._ref_counts[shared[-1]] > 1 or shared[-1] in self.tree)
        self.hold(shared)
        if must_copy:
            allocation.copy_from = allocation.pages.pop()
        if self.extend(allocation, tokens):
            return allocation
        self.close(allocation)
        return None

    def extend(self, allocation: Allocation, tokens: int) -> bool:
        """Adds pages until `tokens` fit. If there are too few, it adds none."""
        added = self.take(self.pages_for(tokens) - len(allocation.pages))
        allocation.pages.extend(added or ())
        return added is not None

    def take(self, count: int) -> list[int] | None:
        return None if count > self.free_pages else [self._take_one() for _ in range(count)]

    def close(self, allocation: Allocation) -> None:
        self._slots.append(allocation.slot)
        self.started(allocation)
        self.release(allocation.pages)

    def started(self, allocation: Allocation) -> None:
        """Releases the copied page once the first step is queued, since every device runs steps in order."""
        if allocation.copy_from is not None:
            self.release([allocation.copy_from])
        allocation.state = allocation.copy_from = None

    def hold(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._ref_counts[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        """Releases the pages from last to first, so that a prefix is evicted from its end."""
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page in self.tree:
                self._idle[page] = None
            else:
                self._freed.append(page)

    def publish(self, key: bytes, page: int) -> None:
        """Adds a page to the tree. It replaces an idle duplicate, whose eviction would cut the path."""
        if (duplicate := self.tree.page_of(key)) is not None:
            if duplicate not in self._idle:
                return
            del self._idle[duplicate]
            self._freed.append(duplicate)
        self.tree.set_page(key, page)

    def forget_prefixes(self) -> None:
        self.tree = PrefixTree(self.tree.max_snapshots)
        self._freed.extend(self._idle)
        self._idle.clear()

    def _take_one(self) -> int:
        if self._freed:
            page = self._freed.pop()
        elif (page := len(self._ref_counts)) < self.total_pages:
            self._ref_counts.append(0)
        else:
            self.tree.remove(page := self._idle.popitem(last=False)[0])
            self.evicted_pages += 1
        self._ref_counts[page] = 1
        return page
