"""The engine core of one of two meshes, with what a hand-over between them needs."""

import itertools
import weakref
from collections.abc import Callable, Collection

from hla_jax.cache.block_manager import BlockManager
from hla_jax.cache.session_cache import SessionCache, SessionCacheManager
from hla_jax.engine.core import EngineCore
from hla_jax.engine.fairness import LongRequestQuota
from hla_jax.engine.options import EngineConfig
from hla_jax.engine.ranks import Rank
from hla_jax.engine.requests import Request
from hla_jax.engine.sizing import CachePlan
from hla_jax.engine.step_loop import StepLoop
from hla_jax.layers.model import Model

Caches = Collection[SessionCache | None]


class _PinningManager(SessionCacheManager):
    """Evicts none of the caches that `pinned` returns."""

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self.pinned: Callable[[], Caches] = tuple

    def holds(self, cache: SessionCache) -> bool:
        return weakref.ref(cache) in self._pages

    def discard(self, cache: SessionCache, block_manager: BlockManager) -> None:
        cache.dropped, cache.state = True, {}
        block_manager.release(self._pages.pop(weakref.ref(cache)))

    def drop_oldest(self, block_manager: BlockManager) -> bool:
        pinned = self.pinned()
        if reference := next((each for each in self._pages if not each() or each() not in pinned), None):
            block_manager.release(self._drop(reference))
        return reference is not None

    def drop_surplus(self, block_manager: BlockManager, max_pages: int, in_use: Caches) -> bool:
        return super().drop_surplus(block_manager, max_pages, {*in_use, *self.pinned()})


class PoolCore(EngineCore):
    def __init__(self, model: Model, plan: CachePlan, options: EngineConfig) -> None:
        super().__init__(model, plan, options)
        self._managers = [_PinningManager(rank.index) for rank in self._scheduler.ranks]
        for rank, manager in zip(self._scheduler.ranks, self._managers, strict=True):
            rank.session_caches = manager
        self._copies, self._preemptions_seen = weakref.WeakSet[SessionCache](), 0

    def join(self, other: EngineCore) -> None:
        """Makes a new core without a pacer share the other's lock and record of updated requests."""
        self._lock, self.updated = other._lock, other.updated  # noqa: SLF001
        self._loop = StepLoop(self.runner, self._scheduler, None, self.clock, self.updated)

    @property
    def unfinished(self) -> list[Request]:
        return [sequence.request for sequence in self._scheduler.unfinished]

    @property
    def free_slots(self) -> int:
        return sum(rank.block_manager.free_slots for rank in self._scheduler.ranks)

    @property
    def top_priority(self) -> int:
        """The highest priority among the running requests and the next to start."""
        first = [rank.waiting[0] for rank in self._scheduler.ranks if rank.waiting]
        return max((each.params.priority for each in (*self._scheduler.running, *first)), default=0)

    def pin(self, caches: Callable[[], Caches]) -> None:
        """From now on, evicts none of the caches that this function returns."""
        for manager in self._managers:
            manager.pinned = caches

    def holds(self, cache: SessionCache) -> bool:
        return any(manager.holds(cache) for manager in self._managers)

    def discard(self, cache: SessionCache) -> None:
        """Frees a cache's pages now, even if a traceback still refers to it."""
        with self.exclusive():
            if self.holds(cache):
                self._managers[cache.rank].discard(cache, self._scheduler.ranks[cache.rank].block_manager)

    def discard_copies(self) -> None:
        """Frees all that `allocate_copy` has given out. Requests that have started keep their pages."""
        for cache in sorted(self._copies, key=lambda each: (each.rank, each.pages)):  # alike in all processes
            self.discard(cache)

    def allocate_copy(self, tokens: int, known: SessionCache | None) -> tuple[SessionCache, int] | None:
        """Allocates pages for a hand-over, and says from which token on they must be filled.

        They start with the full pages of `known`, a cache of the first tokens, if this core still holds it.
        """
        with self.exclusive():
            self._scheduler.retire()
            size, ranks, shared = self.runner.storage.size, sorted(self._scheduler.ranks, key=_load), []
            if known and self.holds(known):
                shared = list(known.pages[: known.tokens // size.page_size])
                ranks = [self._scheduler.ranks[known.rank]]
            for may_drop, rank in itertools.product((False, True), ranks):
                if (pages := self._take(rank, tokens, shared, may_drop)) is not None:
                    self._loop.dispatch_all_stages()  # a step in flight may still write to those pages
                    self._copies.add(copy := rank.session_caches.keep(tokens, pages, {}))
                    return copy, len(shared) * size.page_size
            return None

    def take_preempted(self) -> list[Request]:
        """Withdraws the requests that have lost their cache to others, for the other mesh to compute."""
        ranks = self._scheduler.ranks
        if self._preemptions_seen == (preemptions := sum(rank.preemptions for rank in ranks)):
            return []
        self._preemptions_seen, taken = preemptions, []
        with self.exclusive():
            for rank, sequence in [(rank, each) for rank in ranks for each in rank.waiting]:
                cache = sequence.request.start_cache
                is_retried = sequence.suspect_until or sequence.has_lost_pages  # which only this core knows
                if sequence.last_step and not (is_retried or sequence.done) and (not cache or cache.dropped):
                    rank.waiting.remove(sequence)
                    taken.append(sequence.request)
        return taken

    def _take(self, rank: Rank, tokens: int, shared: list[int], may_drop: bool) -> list[int] | None:
        (manager := rank.block_manager).hold(shared)
        while (pages := manager.take(manager.pages_for(tokens) - len(shared))) is None:
            if not (may_drop and self._drop_session(rank)):
                manager.release(shared)
                return None
        return shared + pages

    def _drop_session(self, rank: Rank) -> bool:
        """Evicts a session's cache on the terms on which a waiting request would."""
        if not rank.running:
            return rank.session_caches.drop_oldest(rank.block_manager)
        in_use = {sequence.request.start_cache for sequence in rank.running}
        most = LongRequestQuota(self.runner.storage.size).max_pages
        return rank.session_caches.drop_surplus(rank.block_manager, most, in_use)


def _load(rank: Rank) -> tuple[int, int]:
    return len(rank.running) + len(rank.waiting), -rank.block_manager.free_pages
