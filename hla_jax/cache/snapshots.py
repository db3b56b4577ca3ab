"""The prefix cache's snapshots of recurrent state, and the order in which they are evicted."""

import enum
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Snapshot = dict[int, Any]  # one sequence's recurrent state, for each layer that has any
IsAwaited = Callable[[bytes, int], bool]  # whether a waiting request passes this key, at this depth


class Retention(enum.IntEnum):
    """A snapshot's rank in eviction: the lowest goes first."""

    SPARE = 0  # unlikely to be used, so it only fills room that no other wants
    RUNNING = 1  # one of the last two of a reply that is still being generated
    KEPT = 2


class Turn(NamedTuple):
    """The prompt whose ending a snapshot was taken for."""

    tail: list[int]  # its tokens after the snapshot
    anchor: Sequence[int]  # the depths of the snapshots that its conversation may go back to


@dataclass
class _Entry:
    state: Snapshot
    depth: int
    retention: Retention
    turn: Turn | None = None


class SnapshotStore:
    """Holds at most `capacity` snapshots, by the key of the page after which each was taken.

    Spare ones are evicted first. Then go those of running replies, while they fill more than half of the
    store, and then the least recently used that no waiting request needs.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[bytes, _Entry] = {}
        self._queues = {retention: OrderedDict[bytes, None]() for retention in Retention}

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: bytes) -> bool:
        return key in self._entries

    def values(self) -> Iterator[Snapshot]:
        return (entry.state for entry in self._entries.values())

    @property
    def has_room_for_spare(self) -> bool:
        return len(self._entries) - len(self._queues[Retention.SPARE]) < self._capacity

    def add(
        self, key: bytes, depth: int, state: Snapshot, retention: Retention, is_awaited: IsAwaited
    ) -> None:
        entry = self._entries.setdefault(key, _Entry(state, depth, retention))
        self._move(key, max(retention, entry.retention))
        while len(self._entries) > self._capacity:
            self.remove(self._next_to_leave(is_awaited))

    def use(self, key: bytes, turn: Turn | None = None) -> Snapshot | None:
        """Returns a snapshot, if there is one, and makes it the last to be evicted."""
        if not (entry := self._entries.get(key)):
            return None
        self._move(key, Retention.KEPT)
        entry.turn = turn or entry.turn
        return entry.state

    def turn_at(self, key: bytes) -> Turn | None:
        return entry.turn if (entry := self._entries.get(key)) else None

    def leave_behind(self, key: bytes) -> None:
        """Makes a running reply's snapshot spare. One at every second page is enough, so the others go."""
        if key in self._queues[Retention.RUNNING]:
            if self._entries[key].depth % 2:
                self.remove(key)
            else:
                self._move(key, Retention.SPARE)

    def remove(self, key: bytes) -> None:
        if entry := self._entries.pop(key, None):
            del self._queues[entry.retention][key]

    def _move(self, key: bytes, retention: Retention) -> None:
        entry = self._entries[key]
        self._queues[entry.retention].pop(key, None)
        entry.retention, self._queues[retention][key] = retention, None

    def _next_to_leave(self, is_awaited: IsAwaited) -> bytes:
        spare, running, kept = self._queues.values()
        if spare or len(running) > self._capacity // 2:
            return next(iter(spare or running))
        return next((key for key in kept if not is_awaited(key, self._entries[key].depth)), next(iter(kept)))
