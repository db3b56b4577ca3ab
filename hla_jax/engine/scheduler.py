"""Decides which tokens each step computes."""

import bisect
import itertools
import operator
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from hla_jax.cache.block_manager import Allocation, BlockManager
from hla_jax.cache.prefixes import Snapshot, page_keys
from hla_jax.cache.session_cache import SessionCacheManager
from hla_jax.cache.size import CacheSize
from hla_jax.engine import fairness
from hla_jax.engine.pacing import Pacer
from hla_jax.engine.requests import Request
from hla_jax.engine.sequence import ScheduledSequence
from hla_jax.engine.sharing import Prefix, end_marks, mark_forks

_BY_RANK = operator.attrgetter("rank")
_LOOKAHEAD = 256  # waiting requests whose snapshots are spared


class Chunk(NamedTuple):
    """Positions `start` to `stop` of a request, which begin at `row` of the step."""

    sequence: ScheduledSequence
    allocation: Allocation
    start: int
    stop: int
    row: int
    state: Snapshot | None = None
    """To put into its slot first."""
    original: int | None = None
    """A page to copy first, into the one in which it starts."""
    snapshot: Snapshot | None = None
    """To fill with its state afterwards."""
    share: float = 0.0
    """If it is a slice: how much of the step's allowance for prompts it took."""

    @property
    def request(self) -> Request:
        return self.sequence.request

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.stop - self.start)


class _Start(NamedTuple):
    """What a waiting request can go on from: a session's pages, or a prefix."""

    pages: Sequence[int]
    tokens: int
    new_pages: int
    """Of all that it needs, those that nobody holds yet."""
    known: int
    usable: int
    """How many of its pages the tree has, and how many of those it can use."""


class Scheduler:
    """Requests start in the order of their ranks. Decoding goes first in a step, and prompts fill the rest.

    When pages run out, idle prefixes go first. Then the last request gives up all its state and later
    starts again, and last of all sessions give up theirs. So the first request always advances, and any
    that fits the cache alone will finish.
    """

    def __init__(
        self,
        size: CacheSize,
        step_tokens: int,
        stages: int = 1,
        most_snapshots: int | None = 0,
        pacer: Pacer | None = None,
    ) -> None:
        """`most_snapshots` is 0 to share no prefixes, and None if the model needs none."""
        self._size, self._step_tokens, self._stages = size, step_tokens, stages
        self._most_snapshots, self._pacer, self._long = most_snapshots, pacer, fairness.LongShare(size)
        self._steps = self._submitted = 0
        self.block_manager = BlockManager(size.slots, size.pages, size.page_size, most_snapshots)
        self.session_caches = SessionCacheManager()
        self.waiting: deque[ScheduledSequence] = deque()
        self.running: list[ScheduledSequence] = []
        self.with_deadlines = weakref.WeakSet[ScheduledSequence]()
        self.preemptions = self.prefix_hits = self.cached_tokens = self.copied_pages = 0

    def submit(self, requests: Sequence[Request], now: float) -> None:
        """Queues the requests of one call. Their deadlines count from `now`."""
        sequences, call = [ScheduledSequence(each, each.scheduling) for each in requests], self._submitted
        self._submitted += len(sequences)
        for serial, sequence in enumerate(sequences, call):
            params, sequence.prefix, sequence.call = sequence.params, self._prefix_of(sequence), call
            sequence.rank = fairness.rank(params.priority, self._steps, serial)
            if params.timeout:
                sequence.deadline = now + float(params.timeout) - params.waited
                self.with_deadlines.add(sequence)
        if self._most_snapshots:
            mark_forks([sequence.prefix for sequence in sequences])
        self.waiting = deque(sequence for sequence in self.waiting if not sequence.done)
        for sequence in (sequence for sequence in sequences if not sequence.done):
            bisect.insort(self.waiting, sequence, key=_BY_RANK)

    @property
    def unfinished(self) -> list[ScheduledSequence]:
        return [sequence for sequence in dict.fromkeys([*self.running, *self.waiting]) if not sequence.done]

    @property
    def has_several_callers(self) -> bool:
        return any(sequence.call != self.running[0].call for sequence in self.running)

    def schedule(self) -> list[Chunk]:
        """The next step. Its tokens count as computed, so a pipeline can start on the step after."""
        self.retire()
        self._grow()
        self._admit()
        self._steps += 1
        chunks: list[Chunk] = []
        row = snapshots = 0
        for sequence, count, share in self._portions():
            mark = self._mark_within(sequence, count := min(count, self._step_tokens - row))
            if count and not (mark and snapshots == self._most_snapshots):  # they all exist at once
                chunks.append(
                    self._chunk(sequence, mark or sequence.computed + count, row, share, bool(mark))
                )
                row, snapshots = chunks[-1].rows.stop, snapshots + bool(mark)
        return chunks

    def publish(self, chunk: Chunk) -> None:
        """Lets others use what a finished step has computed."""
        prefix = chunk.sequence.prefix
        tree = self.block_manager.tree
        depth = chunk.stop // self._size.page_size
        prefix.publish(self.block_manager, chunk.allocation.pages, depth)
        if chunk.snapshot is not None and depth <= len(prefix.keys):
            tree.add_snapshot(prefix.keys[depth - 1], depth, chunk.snapshot, self._is_awaited)

    def _is_awaited(self, key: bytes, depth: int) -> bool:
        return any(each.prefix.passes(key, depth) for each in itertools.islice(self.waiting, _LOOKAHEAD))

    def retire(self) -> None:
        """Takes back what finished and cancelled requests hold, and sessions that are gone."""
        self._drop_done()  # apart, since its variables may be the last to refer to a session's pages
        self.session_caches.sweep(self.block_manager)

    def forget(self) -> None:
        """Nothing that has been computed so far may be used again, except by the request that did it."""
        self.block_manager.forget_prefixes()
        while self.session_caches.drop_oldest(self.block_manager):
            pass
        for sequence in self.running:
            sequence.prefix, sequence.is_stale = Prefix(), True

    def restart(self) -> None:
        """Forgets all state, whatever condition it is in. Unfinished requests start again."""
        sequences = sorted(self.unfinished, key=_BY_RANK)
        for sequence in sequences:
            sequence.allocation, sequence.computed = None, 0
            try:
                sequence.request.recover()
            except Exception as error:  # the fault that interrupted the step, met again
                sequence.request.fail(error)
        self.waiting = deque(sequences)
        self.running = []
        self.session_caches.forget()
        evicted, size = self.block_manager.evicted_pages, self._size
        self.block_manager = BlockManager(size.slots, size.pages, size.page_size, self._most_snapshots)
        self.block_manager.evicted_pages = evicted

    def _prefix_of(self, sequence: ScheduledSequence) -> Prefix:
        request = sequence.request
        if (
            request.done
            or (request.start_cache and not request.start_cache.dropped)
            or self._most_snapshots == 0
        ):
            return Prefix()
        depth = request.first_wanted() // self._size.page_size
        keys = page_keys(request.tokens, request.images, self._size.page_size, depth, sequence.params.scope)
        return Prefix(keys, set(end_marks(depth) if self._most_snapshots else ()))

    def _portions(self) -> list[tuple[ScheduledSequence, int, float]]:
        """Who is due in this step, with how many tokens, and with what share if that is a slice."""
        near = range(1, 2 * self._step_tokens + 1)
        suspects = [each for each in self.running if each.suspect_until - each.computed in near]
        running = suspects[:1] or self.running  # alone, so that a second failure shows whose it is
        most_decoding = -(-len(running) // self._stages)  # so that every stage has some
        decoding = [(sequence, 1, 0.0) for sequence in running if sequence.remaining == 1][:most_decoding]
        prompts = [sequence for sequence in running if sequence.remaining > 1]
        by_urgency = sorted(prompts, key=lambda sequence: fairness.urgency(sequence, self._steps))
        if self._pacer and decoding and prompts and self.has_several_callers:
            in_order = prompts if fairness.is_turn_of_the_oldest(self._steps) else by_urgency
            return [*decoding, *self._pacer.slices(in_order)]
        return [*decoding, *((sequence, sequence.remaining, 0.0) for sequence in by_urgency)]

    def _mark_within(self, sequence: ScheduledSequence, count: int) -> int | None:
        """The position of its next snapshot, if so many tokens reach it."""
        mark = sequence.prefix.next_mark(sequence.computed // (page_size := self._size.page_size))
        return mark * page_size if mark and mark * page_size <= sequence.computed + count else None

    def _chunk(
        self, sequence: ScheduledSequence, stop: int, row: int, share: float, ends_at_mark: bool
    ) -> Chunk:
        allocation, start = sequence.allocation, sequence.computed
        assert allocation
        sequence.computed, sequence.last_step = stop, self._steps
        if not share:
            sequence.slice = None  # what it learned no longer holds at its new position
        begin = allocation.state, allocation.original
        self.copied_pages += allocation.original is not None
        self.block_manager.started(allocation)
        snapshot: Snapshot | None = {} if ends_at_mark else None
        return Chunk(sequence, allocation, start, sequence.computed, row, *begin, snapshot, share)

    # A request joins its new list before it leaves the old one, so an interrupt cannot lose it.

    def _drop_done(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.done]:
            self._release(sequence)
            self.running.remove(sequence)
        while self.waiting and self.waiting[0].done:
            self.waiting.popleft()

    def _grow(self) -> None:
        for sequence in list(self.running):
            while sequence.allocation and not self.block_manager.extend(
                sequence.allocation, len(sequence.request.tokens)
            ):
                if (
                    self.session_caches.drop_oldest(self.block_manager)
                    if len(self.running) == 1
                    else self._drop_surplus()
                ):
                    continue
                self._preempt(self.running[-1])

    def _preempt(self, sequence: ScheduledSequence) -> None:
        self._release(sequence)
        bisect.insort(self.waiting, sequence, key=_BY_RANK)
        self.running.remove(sequence)
        self.preemptions += 1

    def _admit(self) -> None:
        """Those that wait for another's prefix, or because their kind has its share, let others pass."""
        self._free_a_slot_for_priority()
        place, long_must_wait = 0, False
        while place < len(self.waiting) and self.block_manager.free_slots:
            if not (sequence := self.waiting[place]).done:
                if not (start := self._start_of(sequence)):
                    place += 1
                    continue
                is_long = self._long.is_long(start.new_pages)
                if (is_long and long_must_wait) or not self._long.has_room(self.running, start.new_pages):
                    place, long_must_wait = place + 1, True
                    continue
                if not self._open(sequence, start):
                    if not self._make_room(is_long):
                        return
                    place = 0
                    continue
                bisect.insort(self.running, sequence, key=_BY_RANK)
            del self.waiting[place]

    def _free_a_slot_for_priority(self) -> None:
        """Only for one that can use it, or it would go back to the one that it was taken from."""
        if self.block_manager.free_slots or not self.waiting:
            return
        first, last = self.waiting[0], self.running[-1]
        outranks = first.params.priority > last.params.priority and first.rank < last.rank
        if (
            outranks
            and (start := self._start_of(first))
            and self._long.has_room(self.running, start.new_pages)
        ):
            self._preempt(last)

    def _call_has_its_share(self, sequence: ScheduledSequence) -> bool:
        """Of the slots, while a later call waits."""
        if sequence.call == self.waiting[-1].call:
            return False
        return sum(each.call == sequence.call for each in self.running) >= self._long.most_slots

    def _make_room(self, for_long: bool) -> bool:
        if not self.running:
            return self.session_caches.drop_oldest(self.block_manager)
        if surplus := None if for_long else self._long.surplus(self.running):
            self._preempt(surplus)
        return surplus is not None or self._drop_surplus()

    def _drop_surplus(self) -> bool:
        """Sessions, too, get only the long requests' share when pages are short."""
        in_use = {sequence.request.start_cache for sequence in self.running}
        return self.session_caches.drop_surplus(self.block_manager, self._long.most_pages, in_use)

    def _follows_another(self, prefix: Prefix, usable: int) -> bool:
        """Whether a running request is about to compute more of it. That one then leaves a snapshot there."""
        for other in self.running if len(prefix.keys) > usable else ():
            depth = prefix.in_common(other.prefix)
            if depth > max(usable, other.prefix.published):
                if self._most_snapshots and other.computed < depth * self._size.page_size:
                    other.prefix.marks.add(depth)
                if not self._most_snapshots or depth in other.prefix.marks:
                    return True
        return False

    def _start_of(self, sequence: ScheduledSequence) -> _Start | None:
        """None if it must let others go first."""
        if self._call_has_its_share(sequence):
            return None
        needed = self.block_manager.pages_for(len(sequence.request.tokens))
        if (cache := sequence.request.start_cache) and not cache.dropped:
            return _Start(cache.pages, cache.tokens, needed - len(cache.pages), 0, 0)
        known, usable = self.block_manager.tree.match(sequence.prefix.keys)
        if self._follows_another(sequence.prefix, usable):
            return None
        new_pages = needed - self.block_manager.held_among(pages := known[:usable])
        return _Start(pages, usable * self._size.page_size, new_pages, len(known), usable)

    def _open(self, sequence: ScheduledSequence, start: _Start) -> bool:
        prefix, cache, usable = sequence.prefix, sequence.request.start_cache, start.usable
        if cache and not cache.dropped:
            self.session_caches.use(cache)
            state = cache.state
        else:
            state = self.block_manager.tree.use_snapshot(prefix.keys[usable - 1]) or {} if usable else {}
        if not (
            allocation := self.block_manager.open(len(sequence.request.tokens), start.pages, start.tokens)
        ):
            return False
        if self._most_snapshots and start.known > usable:
            prefix.marks.add(start.known)  # it forks here from an earlier prompt
        allocation.state, prefix.published = state, usable
        sequence.allocation, sequence.computed = allocation, start.tokens
        sequence.shared_pages, sequence.last_step = len(allocation.pages) - start.new_pages, self._steps
        if sequence.request.cached_tokens is None:
            sequence.request.cached_tokens = start.tokens
        self.prefix_hits += usable > 0
        self.cached_tokens += start.tokens
        return True

    def _release(self, sequence: ScheduledSequence) -> None:
        if sequence.allocation:
            self.block_manager.close(sequence.allocation)
        sequence.allocation, sequence.computed = None, 0
