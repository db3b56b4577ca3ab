"""Decides which tokens each step computes."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from hla_jax.cache.block_manager import Allocation, BlockManager
from hla_jax.cache.session_cache import SessionCacheManager
from hla_jax.cache.size import CacheSize
from hla_jax.cache.snapshots import Retention, Snapshot
from hla_jax.engine import fairness
from hla_jax.engine.pacing import Pacer
from hla_jax.engine.requests import Request
from hla_jax.engine.sequence import ScheduledSequence
from hla_jax.engine.sharing import Mark, Prefix, mark_forks
from hla_jax.engine.waiting import BY_RANK, Deadlines, WaitingQueue

_LOOKAHEAD = 256  # waiting requests whose snapshots are spared from eviction


class Chunk(NamedTuple):
    """Positions `start` to `stop` of a request, which begin at `row` of the step."""

    sequence: ScheduledSequence
    allocation: Allocation
    start: int
    stop: int
    row: int
    state: Snapshot | None = None  # recurrent state to load into the slot first
    copy_from: int | None = None  # a shared page to copy first, into the page in which the chunk starts
    snapshot: Snapshot | None = None  # receives the recurrent state after the chunk
    share: float = 0.0  # the fraction of the step's prefill budget that it took, if `Pacer` sliced it
    mark: Mark | None = None  # says how firmly the prefix cache keeps `snapshot`

    @property
    def request(self) -> Request:
        return self.sequence.request

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.stop - self.start)


class _Start(NamedTuple):
    """The cached pages from which a waiting request can start: a session's, or a prefix's."""

    pages: Sequence[int]
    tokens: int
    new_pages: int  # pages that it needs and that nobody holds yet
    known: int  # its pages that are in the prefix tree
    usable: int  # how many of those it can start from


class Scheduler:
    """Admits requests in order of rank. Each step takes decoding first, and fills up with chunked prefill.

    When pages run out, it evicts idle prefixes, then preempts the last request, which is later recomputed,
    and last drops sessions' caches. So the first request always advances, and any that fits alone finishes.
    """

    def __init__(
        self,
        size: CacheSize,
        step_tokens: int,
        stages: int = 1,
        max_snapshots: int | None = 0,
        pacer: Pacer | None = None,
    ) -> None:
        """`max_snapshots` is 0 to turn prefix caching off, and None if the model has no recurrent state."""
        self._size, self._step_tokens, self._stages = size, step_tokens, stages
        self._max_snapshots, self._pacer = max_snapshots, pacer
        self._quota = fairness.LongRequestQuota(size)
        self._steps = self._submitted = 0
        self.block_manager = BlockManager(size.slots, size.pages, size.page_size, max_snapshots)
        self.session_caches = SessionCacheManager()
        self.waiting, self.deadlines = WaitingQueue(), Deadlines()
        self.running: list[ScheduledSequence] = []
        self.preemptions = self.prefix_hits = self.cached_tokens = self.copied_pages = 0

    def submit(self, requests: Sequence[Request], now: float) -> None:
        """Queues the requests of one call. Their deadlines count from `now`."""
        sequences, call = [ScheduledSequence(each, each.scheduling) for each in requests], self._submitted
        self._submitted += len(sequences)
        for serial, sequence in enumerate(sequences, call):
            params, sequence.prefix, sequence.call = sequence.params, self._prefix_of(sequence), call
            sequence.rank = fairness.rank(params.priority, self._steps, serial)
            if params.timeout:
                self.deadlines.add(sequence, now + float(params.timeout) - params.waited)
        if self._max_snapshots:
            mark_forks([sequence.prefix for sequence in sequences if sequence.prefix])
        self.waiting.purge()
        for sequence in (sequence for sequence in sequences if not sequence.done):
            self.waiting.add(sequence)

    @property
    def unfinished(self) -> list[ScheduledSequence]:
        return [sequence for sequence in dict.fromkeys([*self.running, *self.waiting]) if not sequence.done]

    @property
    def has_several_callers(self) -> bool:
        return any(sequence.call != self.running[0].call for sequence in self.running)

    def schedule(self) -> list[Chunk]:
        """Returns the next step's chunks. They count as computed, so a pipeline can start another step."""
        self.retire()
        self._extend_running()
        self._admit()
        self._steps += 1
        chunks: list[Chunk] = []
        row = snapshots = 0
        for sequence, count, share in self._token_counts():
            mark = self._mark_within(sequence, count := min(count, self._step_tokens - row))
            if mark and snapshots == self._max_snapshots:  # a step's snapshots coexist
                if mark.retention is Retention.KEPT or count > 1:
                    continue
                mark = None  # decoding does not wait for its turn
            if count:
                stop = mark.position if mark else sequence.computed + count
                chunks.append(self._chunk(sequence, stop, row, share, mark))
                row, snapshots = chunks[-1].rows.stop, snapshots + bool(mark)
        return chunks

    def schedule_ahead(self, current: Sequence[Chunk]) -> list[Chunk]:
        """Returns a decode step for the tokens that `current` is still sampling, or no chunks.

        It does so only where nothing has to be decided: no request waits, and none reaches a page's edge,
        where it needs a page or a snapshot. A request that turns out to have stopped wastes one token.
        """

        def can_continue(chunk: Chunk) -> bool:
            sequence, size = chunk.sequence, self._size.page_size
            is_plain = not sequence.params.keeps_cache and sequence.suspect_until <= chunk.start
            is_plain &= not chunk.request.hook_set
            is_within_page = 0 < chunk.stop % size < size - 1
            return is_plain and is_within_page and not sequence.remaining and chunk.request.may_run_ahead()

        if self.waiting or len(current) != len(self.running) or not all(map(can_continue, current)):
            return []
        self._steps += 1
        return [
            self._chunk(chunk.sequence, chunk.stop + 1, row, 0.0, None) for row, chunk in enumerate(current)
        ]

    def publish(self, chunk: Chunk) -> None:
        """Adds a finished chunk's full pages and snapshot to the prefix cache."""
        if prefix := chunk.sequence.prefix:
            prefix.publish(self.block_manager, chunk.allocation.pages, chunk.stop)
            if chunk.mark and chunk.snapshot:
                prefix.add_snapshot(self.block_manager, chunk.mark, chunk.snapshot, self._is_awaited)

    def _is_awaited(self, key: bytes, depth: int) -> bool:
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

    def restart(self) -> None:
        """Discards all state, even if it is inconsistent. Unfinished requests start again."""
        sequences = sorted(self.unfinished, key=BY_RANK)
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
        evicted, size = self.block_manager.evicted_pages, self._size
        self.block_manager = BlockManager(size.slots, size.pages, size.page_size, self._max_snapshots)
        self.block_manager.evicted_pages = evicted

    def _prefix_of(self, sequence: ScheduledSequence) -> Prefix | None:
        request = sequence.request
        # Traces and hooks must see every token, and may replace values.
        if request.done or request.needs_logits or request.hook_set or self._max_snapshots == 0:
            return None
        return Prefix(request, sequence.params.scope, self._size.page_size, bool(self._max_snapshots))

    def _token_counts(self) -> list[tuple[ScheduledSequence, int, float]]:
        """Returns (sequence, tokens, share of the prefill budget if sliced) for each one due in this step."""
        near = range(1, 2 * self._step_tokens + 1)
        suspects = [each for each in self.running if each.suspect_until - each.computed in near]
        running = suspects[:1] or self.running  # alone, so that a second failure shows whose it is
        max_decoding = -(-len(running) // self._stages)  # so that every stage has some
        decoding = [(sequence, 1, 0.0) for sequence in running if sequence.remaining == 1][:max_decoding]
        prompts = [sequence for sequence in running if sequence.remaining > 1]
        ranked = sorted(prompts, key=lambda each: fairness.prefill_rank(each, self._steps))
        if self._pacer and decoding and prompts and self.has_several_callers:
            in_order = prompts if fairness.oldest_goes_first(self._steps) else ranked
            return [*decoding, *self._pacer.slices(in_order)]
        return [*decoding, *((sequence, sequence.remaining, 0.0) for sequence in ranked)]

    def _mark_within(self, sequence: ScheduledSequence, count: int) -> Mark | None:
        """Returns the sequence's next snapshot, if `count` more tokens reach it."""
        prefix, start = sequence.prefix, sequence.computed
        return prefix.next_mark(start, start + count, self.block_manager.tree.snapshots) if prefix else None

    def _chunk(
        self, sequence: ScheduledSequence, stop: int, row: int, share: float, mark: Mark | None
    ) -> Chunk:
        allocation, start = sequence.allocation, sequence.computed
        assert allocation
        sequence.computed, sequence.last_step = stop, self._steps
        if not share:
            sequence.slice = None  # the learnt size does not hold at the new position
        begin = allocation.state, allocation.copy_from
        self.copied_pages += allocation.copy_from is not None
        self.block_manager.started(allocation)
        snapshot: Snapshot | None = {} if mark else None
        return Chunk(sequence, allocation, start, sequence.computed, row, *begin, snapshot, share, mark)

    # A request joins its new list before it leaves the old one, so an interrupt cannot lose it.

    def _drop_done(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.done]:
            self._release(sequence)
            self.running.remove(sequence)
        self.waiting.trim()

    def _extend_running(self) -> None:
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

    def _admit(self) -> None:
        """Starts waiting requests in order, skipping those held up by a quota or by another's prefix."""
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
            bisect.insort(self.running, sequence, key=BY_RANK)
            self.waiting.remove(sequence)
        return False

    def _free_a_slot_for_priority(self) -> None:
        """Preempts the last running request for one of higher priority, if there are pages for that one."""
        if self.block_manager.free_slots or not self.waiting:
            return
        first, last = self.waiting[0], self.running[-1]
        outranks = first.params.priority > last.params.priority and first.rank < last.rank
        start = self._start_of(first) if outranks else None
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
        sequence.shared_pages, sequence.last_step = len(allocation.pages) - start.new_pages, self._steps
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
