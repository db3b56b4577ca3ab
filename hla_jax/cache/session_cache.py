"""The pages and recurrent state that sessions keep between their requests."""

import weakref
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from hla_jax.cache.block_manager import BlockManager
from hla_jax.cache.snapshots import Snapshot
from hla_jax.layers.user_hooks import NO_HOOKS, HookSet


@dataclass(eq=False)
class SessionCache:
    """A sequence's cache after `tokens` tokens. It never changes, so forks share it."""

    tokens: int
    pages: "array[int]"
    state: Snapshot
    dropped: bool = False  # whether the engine has evicted it, so that the tokens must be recomputed
    hooks: HookSet = NO_HOOKS  # those under which it was computed
    rank: int = 0  # the data-parallel rank that holds it

    def serves(self, hooks: HookSet) -> bool:
        """Whether a request with these hooks may continue from it."""
        return self.hooks is hooks and not hooks.needs_all_keys


class SessionCacheManager:
    """Holds the pages of each `SessionCache` for as long as someone refers to it."""

    def __init__(self, rank: int = 0) -> None:
        self.dropped, self._rank = 0, rank
        self.pinned: Callable[[], Collection[SessionCache | None]] = tuple
        """Returns the caches that may not be evicted, since they await a hand-over to another mesh."""
        self._pages: dict[weakref.ref[SessionCache], array[int]] = {}  # the least recently used first
        # Released later, by `sweep`: the garbage collector may run in the middle of a step.
        self._unreferenced: deque[weakref.ref[SessionCache]] = deque()

    def keep(
        self, tokens: int, held: Sequence[int], state: Snapshot, hooks: HookSet = NO_HOOKS
    ) -> SessionCache:
        cache = SessionCache(tokens, array("i", held), state, hooks=hooks, rank=self._rank)
        self._pages[weakref.ref(cache, self._unreferenced.append)] = cache.pages
        return cache

    def use(self, cache: SessionCache) -> None:
        reference = next(each for each in self._pages if each() is cache)
        self._pages[reference] = self._pages.pop(reference)

    def holds(self, cache: SessionCache) -> bool:
        return weakref.ref(cache) in self._pages

    def discard(self, cache: SessionCache, block_manager: BlockManager) -> None:
        """Frees a cache that is no longer needed, which does not count as an eviction."""
        cache.dropped, cache.state = True, {}
        block_manager.release(self._pages.pop(weakref.ref(cache)))

    def sweep(self, block_manager: BlockManager) -> None:
        while self._unreferenced:
            block_manager.release(self._pages.pop(self._unreferenced.popleft(), ()))

    def drop_oldest(self, block_manager: BlockManager) -> bool:
        if reference := next(self._evictable(), None):
            block_manager.release(self._drop(reference))
        return reference is not None

    def drop_surplus(
        self, block_manager: BlockManager, max_pages: int, in_use: Collection[SessionCache | None]
    ) -> bool:
        """Drops the oldest idle cache, if several together hold more than `max_pages` pages."""
        if len(self._pages) < 2 or sum(map(len, self._pages.values())) <= max_pages:
            return False
        idle = next((each for each in self._evictable() if each() not in in_use), None)
        if idle is None or len(set[int]().union(*self._pages.values())) <= max_pages:
            return False
        block_manager.release(self._drop(idle))
        return True

    def forget(self) -> None:
        """Drops every cache without releasing its pages, for when the block manager is replaced."""
        for reference in list(self._pages):
            self._drop(reference)

    def _evictable(self) -> Iterator["weakref.ref[SessionCache]"]:
        pinned = set(filter(None, self.pinned()))
        return (each for each in self._pages if each() not in pinned)

    def _drop(self, reference: "weakref.ref[SessionCache]") -> "array[int]":
        if cache := reference():
            cache.dropped, cache.state = True, {}
            self.dropped += 1
        return self._pages.pop(reference)
