"""The requests that wait for a slot, and deadlines. A step's work does not grow with their number."""

import bisect
import heapq
import operator
import weakref
from collections.abc import Iterator

from hla_jax.engine.sequence import ScheduledSequence

IN_ORDER = operator.attrgetter("order")
_WINDOW = 8


class WaitingQueue:
    """Holds sequences in their order. Cancelled ones leave when they are met, or when it has doubled."""

    def __init__(self) -> None:
        self._sequences: list[ScheduledSequence] = []
        self._unseen: list[ScheduledSequence] = []  # those that `candidates` has not yet passed
        self._cursor = self._size_at_purge = 0

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[ScheduledSequence]:
        return iter(self._sequences)

    def __getitem__(self, place: int) -> ScheduledSequence:
        return self._sequences[place]

    def add(self, sequence: ScheduledSequence) -> None:
        bisect.insort(self._sequences, sequence, key=IN_ORDER)
        bisect.insort(self._unseen, sequence, key=IN_ORDER)

    def remove(self, sequence: ScheduledSequence) -> None:
        _discard(self._unseen, sequence)
        _discard(self._sequences, sequence)

    def purge(self) -> None:
        """Removes every finished sequence, unless the queue is long and has not doubled since last time."""
        if len(self) <= _WINDOW or len(self) >= 2 * self._size_at_purge:
            self._sequences = [each for each in self._sequences if not each.done]
            self._unseen = [each for each in self._unseen if not each.done]
            self._size_at_purge = len(self)

    def trim(self) -> None:
        """Removes the finished sequences at both ends."""
        for end in (0, -1):
            while self._sequences and self._sequences[end].done:
                self.remove(self._sequences[end])

    def candidates(self) -> Iterator[ScheduledSequence]:
        """Yields sequences in their order, for the caller to `remove` or to pass over.

        Few are offered again once passed over: the first, the last, and a window that moves along the rest.
        """
        last = len(self) - _WINDOW
        self._cursor = self._cursor + _WINDOW if self._cursor + _WINDOW < last else 0
        places = sorted({start + nth for start in (0, self._cursor, last) for nth in range(_WINDOW)})
        for sequence in [self[place] for place in places if 0 <= place < len(self)]:
            while self._unseen and self._unseen[0].order < sequence.order:
                yield from self._offer(self._unseen[0])
            yield from self._offer(sequence)

    def _offer(self, sequence: ScheduledSequence) -> Iterator[ScheduledSequence]:
        if sequence.done:
            self.remove(sequence)
        else:
            yield sequence
            _discard(self._unseen, sequence)


def _discard(sequences: list[ScheduledSequence], sequence: ScheduledSequence) -> None:
    place = bisect.bisect_left(sequences, sequence.order, key=IN_ORDER)
    if place < len(sequences) and sequences[place] is sequence:
        del sequences[place]


class Deadlines:
    """A heap of the sequences that have a timeout. It keeps none of them alive."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, tuple[int, int], weakref.ref[ScheduledSequence]]] = []

    def add(self, sequence: ScheduledSequence, deadline: float) -> None:
        heapq.heappush(self._heap, (deadline, sequence.order, weakref.ref(sequence)))

    def first(self) -> tuple[float, ScheduledSequence] | None:
        """Returns the earliest deadline of an unfinished sequence, and that sequence."""
        while self._heap:
            deadline, _, reference = self._heap[0]
            if (sequence := reference()) and not sequence.done:
                return deadline, sequence
            heapq.heappop(self._heap)
        return None
