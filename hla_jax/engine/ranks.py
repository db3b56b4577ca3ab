"""One data-parallel rank's queue and cache: which of its requests hold a slot and pages."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from hla_jax.cache.block_manager import BlockManager
from hla_jax.cache.session_cache import SessionCacheManager
from hla_jax.cache.size import CacheSize
from hla_jax.engine import fairness
from hla_jax.engine.sequence import ScheduledSequence
from hla_jax.engine.sharing import Prefix
from hla_jax.engine.waiting import IN_ORDER, WaitingQueue

_LOOKAHEAD = 256  # waiting requests whose snapshots are spared from eviction


class _Start(NamedTuple):
    """The cached pages from which a waiting request can start: a session's, or a prefix's."""

    pages: Sequence[int]
    tokens: int
    new_pages: int  # pages that it needs and that nobody holds yet
    known: int  # its pages that are in the prefix tree
    usable: int  # how many of those it can start from


class Rank:
    """Admits its requests in order. Without data parallelism, an engine has one rank.

    When pages run out, it evicts idle prefixes, then preempts the last request, which is later recomputed,
    and last drops sessions' caches. So the first request always advances, and any that fits alone finishes.
    """

    def __init__(self, index: int, size: CacheSize, max_snapshots: int | None) -> None:
        self.index, self._size, self._max_snapshots = index, size, max_snapshots
        self._quota, self._step = fairness.LongRequestQuota(size), 0
        self.block_manager, self.session_caches = self._new_block_manager(), SessionCacheManager(index)
        self.waiting = WaitingQueue()
        self.running: list[ScheduledSequence] = []
        self.preemptions = self.prefix_hits = self.cached_tokens = 0

    def _new_block_manager(self) -> BlockManager:
        size = self._size
        return BlockManager(size.slots, size.pages, size.page_size, self._max_snapshots, self.index)

    @property
    def unfinished(self) -> list[ScheduledSequence]:
        return [sequence for sequence in dict.fromkeys([*self.running, *self.waiting]) if not sequence.done]

    def is_awaited(self, key: bytes, depth: int) -> bool:
        first = itertools.islice(self.waiting, _LOOKAHEAD)
        return any(each.prefix and each.prefix.passes(key, depth) for each in first)

    def retire(self) -> None:
        """Frees the pages and slots of finished or cancelled requests, and of garbage-collected sessions."""
        self._drop_done()  # a separate call, since its locals may be the last references to a session cache
        self.session_caches.sweep(self.block_manager)

    def forget(self) -> None:
        """Invalidates prefixes and session caches. Running requests keep their state, but cannot share it."""
        self.block_manager.forget_prefixes()
        while self.session_caches.drop_oldest(self.block_manager):
            pass
        for sequence in self.running:
            sequence.prefix, sequence.is_stale = None, True

    def restart(self, sequences: Sequence[ScheduledSequence]) -> None:
        """Discards all state, even if it is inconsistent. These requests start again."""
        waiting = WaitingQueue()
        for sequence in sequences:
            sequence.allocation, sequence.computed = None, 0
            try:
                sequence.request.recover()
            except Exception as error:  # the fault that interrupted the step, met again
                sequence.request.fail(error)
            waiting.add(sequence)
        self.waiting = waiting
        self.running = []
        self.session_caches.forget()
        evicted = self.block_manager.evicted_pages
        self.block_manager = self._new_block_manager()
        self.block_manager.evicted_pages = evicted

    # A request joins its new list before it leaves the old one, so an interrupt cannot lose it.

    def _drop_done(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.done]:
            self._release(sequence)
            self.running.remove(sequence)
        self.waiting.trim()

    def extend_running(self) -> None:
        manager = self.block_manager
        for sequence in list(self.running):
            tokens = len(sequence.request.tokens)
            while sequence.allocation and not manager.extend(sequence.allocation, tokens):
                is_alone = len(self.running) == 1
                if not (self.session_caches.drop_oldest(manager) if is_alone else self._drop_surplus()):
                    self._preempt(self.running[-1])

    def _preempt(self, sequence: ScheduledSequence) -> None:
        self._release(sequence)
        self.waiting.add(sequence)
        self.running.remove(sequence)
        self.preemptions += 1

    def admit(self, step: int) -> None:
        """Starts waiting requests in order, skipping those held up by a quota or by another's prefix."""
        self._step = step
        self._free_a_slot_for_priority()
        while self._admit_until_full():
            pass

    def _admit_until_full(self) -> bool:
        """Returns whether it has made room for a request that found too few pages, so must start over."""
        long_must_wait = False
        for sequence in self.waiting.candidates() if self.waiting and self.block_manager.free_slots else ():
            if not self.block_manager.free_slots:
                break
            if not (start := self._start_of(sequence)):
                continue
            is_long = self._quota.is_long(start.new_pages)
            if (is_long and long_must_wait) or not self._quota.has_room(self.running, start.new_pages):
                long_must_wait = True
                continue
            if not self._allocate(sequence, start):
                return self._make_room(is_long)
            bisect.insort(self.running, sequence, key=IN_ORDER)
            self.waiting.remove(sequence)
        return False

    def _free_a_slot_for_priority(self) -> None:
        """Preempts the last running request for one of higher priority, if there are pages for that one."""
        if self.block_manager.free_slots or not self.waiting:
            return
        first, last = self.waiting[0], self.running[-1]
        goes_first = first.params.priority > last.params.priority and first.order < last.order
        start = self._start_of(first) if goes_first else None
        if start and self._quota.has_room(self.running, start.new_pages):
            self._preempt(last)

    def _call_at_quota(self, sequence: ScheduledSequence) -> bool:
        """Whether the sequence's call holds its quota of slots while another call is last in the queue."""
        if sequence.call == self.waiting[-1].call:
            return False
        return sum(each.call == sequence.call for each in self.running) >= self._quota.max_slots

    def _make_room(self, for_long: bool) -> bool:
        if not self.running:
            return self.session_caches.drop_oldest(self.block_manager)
        if surplus := None if for_long else self._quota.over_quota(self.running):
            self._preempt(surplus)
        return surplus is not None or self._drop_surplus()

    def _drop_surplus(self) -> bool:
        """Drops an idle session's cache if sessions exceed the same page quota as long requests."""
        in_use = {sequence.request.start_cache for sequence in self.running}
        return self.session_caches.drop_surplus(self.block_manager, self._quota.max_pages, in_use)

    def _waits_for_prefix(self, prefix: Prefix, usable: int) -> bool:
        """Whether a running request is about to compute more of `prefix`. If so, it will take a snapshot."""
        for other in self.running if len(prefix.keys) > usable else ():
            depth = prefix.common_depth(other.prefix) if other.prefix else 0
            if other.prefix and depth > max(usable, other.prefix.published):
                if self._max_snapshots and other.computed < depth * self._size.page_size:
                    other.prefix.marks.add(depth)
                if not self._max_snapshots or depth in other.prefix.marks:
                    return True
        return False

    def _start_of(self, sequence: ScheduledSequence) -> _Start | None:
        """Returns where the sequence can start from, or None if it must let others go first."""
        if self._call_at_quota(sequence):
            return None
        needed = self.block_manager.pages_for(len(sequence.request.tokens))
        if (cache := sequence.request.start_cache) and not cache.dropped:
            return _Start(cache.pages, cache.tokens, needed - len(cache.pages), 0, 0)
        if not (prefix := sequence.prefix):
            return _Start((), 0, needed, 0, 0)
        known, usable = self.block_manager.tree.match(prefix.keys)
        if self._waits_for_prefix(prefix, usable):
            return None
        new_pages = needed - self.block_manager.held_among(pages := known[:usable])
        return _Start(pages, usable * self._size.page_size, new_pages, len(known), usable)

    def _allocate(self, sequence: ScheduledSequence, start: _Start) -> bool:
        prefix, cache, usable = sequence.prefix, sequence.request.start_cache, start.usable
        snapshots = self.block_manager.tree.snapshots
        if cache and not cache.dropped:
            self.session_caches.use(cache)
            state = cache.state
        else:
            state = snapshots.use(prefix.keys[usable - 1]) or {} if prefix and usable else {}
        allocation = self.block_manager.open(len(sequence.request.tokens), start.pages, start.tokens)
        if not allocation:
            return False
        if prefix:
            if start.known > usable:
                prefix.marks.add(start.known)  # it forks here from an earlier prompt
            prefix.published = usable
            prefix.begin(start.tokens, snapshots)
        allocation.state = state
        sequence.allocation, sequence.computed = allocation, start.tokens
        sequence.shared_pages, sequence.last_step = len(allocation.pages) - start.new_pages, self._step
        if sequence.request.cached_tokens is None:
            sequence.request.cached_tokens = start.tokens
        self.prefix_hits += usable > 0
        self.cached_tokens += start.tokens
        return True

    def _release(self, sequence: ScheduledSequence) -> None:
        if sequence.allocation:
            if sequence.prefix:
                sequence.prefix.end(self.block_manager, sequence.allocation.pages)
            self.block_manager.close(sequence.allocation)
        sequence.allocation, sequence.computed = None, 0
