"""Decides which tokens each step computes."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hla_jax.cache.block_manager import Allocation
from hla_jax.cache.session_cache import SessionCache
from hla_jax.cache.size import CacheSize
from hla_jax.cache.snapshots import Retention, Snapshot
from hla_jax.engine import fairness, routing
from hla_jax.engine.pacing import Pacer
from hla_jax.engine.ranks import Rank
from hla_jax.engine.requests import Request
from hla_jax.engine.sequence import ScheduledSequence
from hla_jax.engine.sharing import Mark, Prefix, mark_forks
from hla_jax.engine.speculation.backoff import DraftBudget
from hla_jax.engine.waiting import IN_ORDER, Deadlines

# A sequence that is due in a step, its tokens, and its share of the prefill budget if it is sliced.
_Due = tuple[ScheduledSequence, int, float]


class Chunk(NamedTuple):
    """Positions `start` to `stop` of a request, which begin at `row` of the step.

    The scheduler counts rows within each rank, and `ModelRunner.laid_out` across all of them.
    """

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
    drafts: tuple[int, ...] = ()  # tokens to verify, in the rows after that of position `stop - 1`

    @property
    def request(self) -> Request:
        return self.sequence.request

    @property
    def rank(self) -> int:
        return self.allocation.rank

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.length)

    @property
    def length(self) -> int:
        """Counts its rows, with those of its drafts."""
        return self.stop - self.start + len(self.drafts)

    def draft_chunk(self) -> "Chunk":
        """Returns the positions of its drafts as a chunk of their own."""
        row = self.row + self.stop - self.start
        return Chunk(self.sequence, self.allocation, self.stop, self.stop + len(self.drafts), row)


class Scheduler:
    """All data-parallel ranks step together. Each takes decoding first, and fills up with chunked prefill."""

    def __init__(
        self,
        size: CacheSize,
        step_tokens: int,
        stages: int = 1,
        max_snapshots: int | None = 0,
        pacer: Pacer | None = None,
        ranks: int = 1,
        budget: DraftBudget | None = None,
    ) -> None:
        """The limits are those of one rank.

        `max_snapshots` is 0 to turn prefix caching off, and None if the model has no recurrent state.
        """
        self._size, self._step_tokens, self._stages = size, step_tokens, stages
        self._max_snapshots, self._pacer, self._budget = max_snapshots, pacer, budget
        self.ranks, self.deadlines = [Rank(index, size, max_snapshots) for index in range(ranks)], Deadlines()
        self._steps = self._submitted = self.copied_pages = 0

    def submit(self, requests: Sequence[Request], now: float) -> None:
        """Queues the requests of one call. Their deadlines count from `now`."""
        sequences, call = [ScheduledSequence(each, each.scheduling) for each in requests], self._submitted
        self._submitted += len(sequences)
        for serial, sequence in enumerate(sequences, call):
            params, sequence.prefix, sequence.call = sequence.params, self._prefix_of(sequence), call
            sequence.order = fairness.queue_order(params.priority, self._steps, serial)
            sequence.awaits_drafts = bool(self._budget)
            if params.timeout:
                self.deadlines.add(sequence, now + float(params.timeout) - params.waited)
        if self._max_snapshots:
            mark_forks([sequence.prefix for sequence in sequences if sequence.prefix])
        for rank in self.ranks:
            rank.waiting.purge()
        for sequence in (sequence for sequence in sequences if not sequence.done):
            routing.choose_rank(self.ranks, sequence, self._size.page_size).waiting.add(sequence)

    @property
    def running(self) -> list[ScheduledSequence]:
        return sorted((each for rank in self.ranks for each in rank.running), key=IN_ORDER)

    @property
    def waiting(self) -> Iterator[ScheduledSequence]:
        return itertools.chain.from_iterable(rank.waiting for rank in self.ranks)

    @property
    def unfinished(self) -> list[ScheduledSequence]:
        return [sequence for rank in self.ranks for sequence in rank.unfinished]

    @property
    def has_unfinished(self) -> bool:
        queues = (queue for rank in self.ranks for queue in (rank.running, rank.waiting))
        return not all(sequence.done for queue in queues for sequence in queue)

    @property
    def has_several_callers(self) -> bool:
        return len({sequence.call for rank in self.ranks for sequence in rank.running}) > 1

    def schedule(self) -> list[Chunk]:
        """Returns the next step's chunks, rank by rank.

        They count as computed, so a pipeline can start another step.
        """
        for rank in self.ranks:
            rank.retire()
            rank.extend_running()
        self._admit()
        self._steps += 1
        due = self._due()
        return [
            chunk for rank in self.ranks for chunk in self._chunks(rank, due, self._most_drafts(rank, due))
        ]

    def schedule_ahead(self, current: Sequence[Chunk]) -> list[Chunk]:
        """Returns a decode step, in the same rows, for the tokens that `current` is still sampling.

        It returns no chunks if a page cannot be had without preempting, or if any other request could go
        on. So nothing is ever taken back. A request that turns out to have stopped wastes one token.
        """
        if not all(map(self._can_continue, current)):
            return []
        if not all(self.ranks[c.rank].block_manager.extend(c.allocation, c.stop + 1) for c in current):
            return []
        self._admit()
        was_preempted = any(chunk.sequence.allocation is not chunk.allocation for chunk in current)
        if was_preempted or any(each.remaining for rank in self.ranks for each in rank.running):
            return []
        self._steps += 1
        due = [(chunk.sequence, 1, 0.0) for chunk in current]
        return [chunk for rank in self.ranks for chunk in self._chunks(rank, due)]

    @staticmethod
    def _can_continue(chunk: Chunk) -> bool:
        sequence, request = chunk.sequence, chunk.request
        is_plain = not (
            sequence.params.keeps_cache or request.hook_set or sequence.suspect_until > chunk.start
        )
        is_newest = sequence.allocation is chunk.allocation and chunk.stop == len(request.tokens)
        has_drafts = chunk.drafts or sequence.awaits_drafts
        return is_plain and is_newest and not has_drafts and request.may_run_ahead()

    def reserve(self, chunk: Chunk, tokens: int) -> bool:
        """Gives a sequence pages for so many `tokens`, if they can be had without preempting."""
        return self.ranks[chunk.rank].block_manager.extend(chunk.allocation, tokens)

    def accept(self, chunks: Sequence[Chunk]) -> list[list[Chunk]]:
        """Counts as computed each chunk's drafts that its request has gone past, and returns them as chunks.

        They are cut wherever the prefix cache takes a snapshot.
        """
        accepted = [list[Chunk]() for _ in chunks]
        snapshots = Counter(each.rank for each in chunks if each.mark)
        for chunk, runs in zip(chunks, accepted, strict=True):
            sequence, store = chunk.sequence, self.ranks[chunk.rank].block_manager.tree.snapshots
            stop = len(chunk.request.tokens) - 1 if chunk.drafts else 0
            while (start := sequence.computed) < stop:
                has_room = snapshots[chunk.rank] != self._max_snapshots
                mark = sequence.prefix.next_mark(start, stop, store) if sequence.prefix and has_room else None
                row = chunk.row + start - chunk.start
                runs.append(self._chunk(sequence, mark.position if mark else stop, row, 0.0, mark))
                snapshots[chunk.rank] += bool(mark)
        return accepted

    def _admit(self) -> None:
        for rank in self.ranks:
            rank.admit(self._steps)
        while len(self.ranks) > 1 and (idle := routing.move_to_idle_rank(self.ranks)):
            idle.admit(self._steps)
            if idle.waiting:  # it had no room after all, and must not hand the request straight back
                break

    def publish(self, chunk: Chunk) -> None:
        """Adds a finished chunk's full pages and snapshot to its rank's prefix cache."""
        if prefix := chunk.sequence.prefix:
            rank = self.ranks[chunk.rank]
            prefix.publish(rank.block_manager, chunk.allocation.pages, chunk.stop)
            if chunk.mark and chunk.snapshot:
                prefix.add_snapshot(rank.block_manager, chunk.mark, chunk.snapshot, rank.is_awaited)

    def keep_for_session(self, chunk: Chunk, state: Snapshot) -> SessionCache:
        """Holds the pages up to the end of a chunk, with the recurrent state after it."""
        manager = (rank := self.ranks[chunk.rank]).block_manager
        manager.hold(pages := chunk.allocation.pages[: manager.pages_for(chunk.stop)])
        return rank.session_caches.keep(chunk.stop, pages, state, chunk.request.hook_set)

    def allocate_session(self, tokens: int) -> SessionCache | None:
        """Takes pages on the emptiest rank. Only one that runs no request drops other sessions for them."""
        self.retire()
        for rank in sorted(self.ranks, key=lambda rank: -rank.block_manager.free_pages):
            manager = rank.block_manager
            while (pages := manager.take(manager.pages_for(tokens))) is None:
                if rank.running or not rank.session_caches.drop_oldest(manager):
                    break
            if pages is not None:
                return rank.session_caches.keep(tokens, pages, {})
        return None

    def retire(self) -> None:
        """Frees the pages and slots of finished or cancelled requests, and of garbage-collected sessions."""
        for rank in self.ranks:
            rank.retire()

    def forget_prefixes(self) -> None:
        for rank in self.ranks:
            rank.block_manager.forget_prefixes()

    def forget(self) -> None:
        """Invalidates prefixes and session caches. Running requests keep their state, but cannot share it."""
        for rank in self.ranks:
            rank.forget()

    def restart(self) -> None:
        """Discards all state, even if it is inconsistent. Unfinished requests start again."""
        homes = {sequence: rank for rank in self.ranks for sequence in rank.unfinished}  # one may be on two
        for rank in self.ranks:
            rank.restart([sequence for sequence, home in homes.items() if home is rank])

    def _prefix_of(self, sequence: ScheduledSequence) -> Prefix | None:
        request = sequence.request
        # Traces and hooks must see every token, and may replace values.
        if request.done or request.needs_logits or request.hook_set or self._max_snapshots == 0:
            return None
        return Prefix(request, sequence.params.scope, self._size.page_size, bool(self._max_snapshots))

    def _due(self) -> list[_Due]:
        """Lists what the running sequences may compute in this step, in the order in which they get room."""
        running, near = self.running, range(1, 2 * self._step_tokens + 1)
        suspects = [each for each in running if each.suspect_until - each.computed in near]
        # A suspect runs alone, so that a second failure shows whose it is.
        by_rank = [suspects[:1]] if suspects else [rank.running for rank in self.ranks]
        decoding: list[_Due] = []
        for own in by_rank:
            most = -(-len(own) // self._stages)  # so that every stage has some
            decoding += [(sequence, 1, 0.0) for sequence in own if sequence.remaining == 1][:most]
        prompts = [sequence for sequence in suspects[:1] or running if sequence.remaining > 1]
        by_priority = sorted(prompts, key=lambda each: fairness.prefill_order(each, self._steps))
        if self._pacer and decoding and prompts and self.has_several_callers:
            in_order = prompts if fairness.oldest_goes_first(self._steps) else by_priority
            return [*decoding, *self._pacer.slices(in_order)]
        return [*decoding, *((sequence, sequence.remaining, 0.0) for sequence in by_priority)]

    def _most_drafts(self, rank: Rank, due: Sequence[_Due]) -> int:
        """Counts the drafts that each decoding sequence of a rank may have in this step."""
        # Hooks and traces take other programs, which advance the recurrent state over every row.
        if not self._budget or any(each.request.hook_set or each.request.needs_logits for each, *_ in due):
            return 0
        own = [sequence.remaining for sequence, *_ in due if sequence.rank == rank.index]
        decoding = own.count(1)
        room = self._step_tokens // 2 if decoding < len(own) else self._step_tokens  # half is left to prompts
        return max(0, min(self._budget.per_sequence(decoding), room // max(decoding, 1) - 1))

    def _chunks(self, rank: Rank, due: Sequence[_Due], most_drafts: int = 0) -> list[Chunk]:
        chunks: list[Chunk] = []
        row = snapshots = 0
        for sequence, wanted, share in (each for each in due if each[0].rank == rank.index):
            start, prefix, count = sequence.computed, sequence.prefix, min(wanted, self._step_tokens - row)
            mark = (
                prefix.next_mark(start, start + count, rank.block_manager.tree.snapshots) if prefix else None
            )
            if mark and snapshots == self._max_snapshots:  # a step's snapshots coexist
                if mark.retention is Retention.KEPT or count > 1:
                    continue
                mark = None  # decoding does not wait for its turn
            if count:
                drafts = sequence.drafts[:most_drafts] if sequence.remaining == 1 else ()
                chunk = self._chunk(sequence, mark.position if mark else start + count, row, share, mark)
                has_pages = drafts and self.reserve(chunk, chunk.stop + len(drafts))
                chunks.append(chunk._replace(drafts=drafts) if has_pages else chunk)
                row, snapshots = chunks[-1].rows.stop, snapshots + bool(mark)
        return chunks

    def _chunk(
        self, sequence: ScheduledSequence, stop: int, row: int, share: float, mark: Mark | None
    ) -> Chunk:
        allocation, start = sequence.allocation, sequence.computed
        assert allocation
        sequence.computed, sequence.last_step, sequence.drafts = stop, self._steps, ()
        if not share:
            sequence.slice = None  # the learnt size does not hold at the new position
        begin = allocation.state, allocation.copy_from
        self.copied_pages += allocation.copy_from is not None
        self.ranks[allocation.rank].block_manager.started(allocation)
        snapshot: Snapshot | None = {} if mark else None
        return Chunk(sequence, allocation, start, sequence.computed, row, *begin, snapshot, share, mark)
