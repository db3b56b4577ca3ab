"""The engine core of one of two meshes, with what a hand-over between them needs."""

import itertools
import weakref
from collections.abc import Callable, Collection

from hla_jax.cache.session_cache import SessionCache
from hla_jax.engine.core import EngineCore
from hla_jax.engine.fairness import LongRequestQuota
from hla_jax.engine.options import EngineConfig
from hla_jax.engine.ranks import Rank
from hla_jax.engine.requests import Request
from hla_jax.engine.sizing import CachePlan
from hla_jax.engine.speculation.settings import Speculation
from hla_jax.engine.step_loop import StepLoop
from hla_jax.layers.model import Model


class PoolCore(EngineCore):
    def __init__(
        self, model: Model, plan: CachePlan, options: EngineConfig, speculation: Speculation | None
    ) -> None:
        super().__init__(model, plan, options, speculation=speculation)
        self._copies, self._preemptions_seen = weakref.WeakSet[SessionCache](), 0

    def join(self, other: EngineCore) -> None:
        """Makes a new core without a pacer share the other's lock and record of updated requests."""
        self._lock, self.updated = other._lock, other.updated  # noqa: SLF001
        self._loop = StepLoop(self.runner, self._scheduler, None, self.clock, self.updated, self._speculator)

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

    def pin(self, caches: Callable[[], Collection[SessionCache | None]]) -> None:
        """From now on, evicts none of the caches that this function returns."""
        for rank in self._scheduler.ranks:
            rank.session_caches.pinned = caches

    def holds(self, cache: SessionCache) -> bool:
        return any(rank.session_caches.holds(cache) for rank in self._scheduler.ranks)

    def discard(self, cache: SessionCache) -> None:
        """Frees a cache's pages now, even if a traceback still refers to it."""
        with self.exclusive():
            if self.holds(cache):
                rank = self._scheduler.ranks[cache.rank]
                rank.session_caches.discard(cache, rank.block_manager)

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
            for rank, sequence in [(own, each) for own in ranks for each in own.waiting]:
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
