"""Prefix caching: a request's page hashes, and where it takes snapshots of its recurrent state."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hla_jax.cache.block_manager import BlockManager
from hla_jax.cache.prefixes import page_keys, root_key
from hla_jax.cache.snapshots import IsAwaited, Retention, Snapshot, SnapshotStore, Turn
from hla_jax.engine.requests import Request

_SPACING_RATIO = 4
_ENDING_TOKENS = 20  # a bound on what chat templates drop from the end of a prompt, such as "<think>\n"


class Mark(NamedTuple):
    """A position at which a request takes a snapshot."""

    position: int
    retention: Retention


class Prefix:
    """A request's path in the prefix tree. Depths are in pages.

    At first it has the full pages before the first position whose logits the request needs. It grows by a
    page whenever the reply has filled one.
    """

    def __init__(self, request: Request, scope: bytes, page_size: int, has_state: bool) -> None:
        self._request, self._root = request, root_key(scope)
        self._page_size, self._has_state = page_size, has_state
        self._prompt_tokens = request.first_wanted() + 1
        self._prompt_depth = request.first_wanted() // page_size
        self.keys: list[bytes] = []
        self._grow(self._prompt_depth)
        self.published = 0  # how many of the pages are in the prefix tree
        self._ending = _ending(self._prompt_tokens, page_size) if has_state else []
        self._anchor: Sequence[int] = self._ending
        self.marks = {*self._ending, *_before(self._prompt_depth if has_state else 0)}
        """The depths in the prompt at which the request takes a snapshot to keep."""

    def common_depth(self, other: "Prefix") -> int:
        depths = range(min(len(self.keys), len(other.keys)))
        return bisect.bisect(depths, False, key=lambda nth: self.keys[nth] != other.keys[nth])

    def passes(self, key: bytes, depth: int) -> bool:
        return self.keys[depth - 1 : depth] == [key]

    def next_mark(self, start: int, stop: int, snapshots: SnapshotStore) -> Mark | None:
        """Returns the first snapshot to take after position `start`, if it comes by `stop`."""
        depths = range(start // self._page_size + 1, stop // self._page_size + 1)
        if not (depths and self._has_state):
            return None
        retentions = {self._prompt_depth - 1: Retention.SPARE} if snapshots.has_room_for_spare else {}
        retentions |= dict.fromkeys(self._end_of_reply(stop), Retention.RUNNING)
        retentions |= dict.fromkeys(self.marks, Retention.KEPT)
        depth = min((each for each in retentions if each in depths), default=None)
        return Mark(depth * self._page_size, retentions[depth]) if depth else None

    def begin(self, computed: int, snapshots: SnapshotStore) -> None:
        """Takes over the anchor of the conversation's last request, if this prompt has all of that one.

        Some chat templates keep the turns of a tool loop whole, and then rewrite them all at the next
        user message. So the ending of the loop's first prompt is its anchor, and must outlast the loop.
        """
        for depth in range(min(computed // self._page_size, self._prompt_depth) * self._has_state, 0, -1):
            if turn := snapshots.turn_at(self.keys[depth - 1]):
                start = depth * self._page_size
                if self._request.tokens[start : start + len(turn.tail)] == turn.tail:
                    self._anchor = turn.anchor
                    self._use(snapshots, self._anchor)
                return

    def publish(self, block_manager: BlockManager, pages: Sequence[int], computed: int) -> None:
        """Adds to the tree the pages that the first `computed` tokens fill."""
        if (depth := computed // self._page_size) > len(self.keys):
            # After a preemption it starts from its own keys, and must skip no position that it wants.
            request = self._request
            self._grow(depth if request.done else min(depth, request.first_wanted() // self._page_size))
        for nth in range(self.published, min(depth, len(self.keys))):
            block_manager.publish(self.keys[nth], pages[nth])
            self.published = nth + 1

    def add_snapshot(
        self, block_manager: BlockManager, mark: Mark, state: Snapshot, is_awaited: IsAwaited
    ) -> None:
        tree, depth = block_manager.tree, mark.position // self._page_size
        if depth > len(self.keys) or tree.page_of(self.keys[depth - 1]) is None:
            return
        if depth > 2:
            tree.snapshots.leave_behind(self.keys[depth - 3])
        tree.snapshots.add(self.keys[depth - 1], depth, state, mark.retention, is_awaited)

    def end(self, block_manager: BlockManager, pages: Sequence[int]) -> None:
        """Keeps what a next turn starts from: the ending of the prompt, and that of the reply."""
        for key, page in zip(self.keys[: self.published], pages, strict=False):
            block_manager.publish(key, page)  # another request's copy of it may have been evicted since
        if not self._has_state:
            return
        snapshots, tokens = block_manager.tree.snapshots, self._request.tokens
        self._use(snapshots, self._anchor)
        for depth in self._ending:
            tail = tokens[depth * self._page_size : self._prompt_tokens]
            snapshots.use(self.keys[depth - 1], Turn(tail, self._anchor))
        self._use(snapshots, range(max(self._prompt_depth + 1, self.published - 1), self.published + 1))

    def _end_of_reply(self, stop: int) -> range:
        """Returns the depths of the reply's last two pages so far. A next turn may rewrite its ending."""
        request = self._request
        last = max(len(request.tokens), stop) // self._page_size  # a step may start before its token is read
        is_generating = request.first_wanted() == len(request.tokens) - 1
        return range(max(self._prompt_depth + 1, last - 1), last + 1) if is_generating else range(0)

    def _use(self, snapshots: SnapshotStore, depths: Sequence[int]) -> None:
        for depth in depths:
            if depth <= len(self.keys):
                snapshots.use(self.keys[depth - 1])

    def _grow(self, depth: int) -> None:
        request, pages = self._request, range(len(self.keys), max(depth, len(self.keys)))
        last = self.keys[-1] if self.keys else self._root
        self.keys += page_keys(request.tokens, request.images, self._page_size, pages, last)


def _ending(tokens: int, page_size: int) -> list[int]:
    """Returns a prompt's last full page, after earlier ones that put its whole ending within two pages."""
    last, first = (tokens - 1) // page_size, (tokens - _ENDING_TOKENS) // page_size
    earlier = range(last - 1, first - 2, -2) if first < last else range(0)
    return [depth for depth in (*reversed(earlier), last) if depth > 0]


def _before(depth: int) -> Iterator[int]:
    """Yields depths at exponentially growing distances before a prompt's end, where others may fork."""
    distance = _SPACING_RATIO
    while distance * _SPACING_RATIO <= depth:
        yield depth - distance
        distance *= _SPACING_RATIO


def mark_forks(prefixes: Sequence[Prefix]) -> None:
    """Marks a snapshot at each depth where the prefixes diverge."""
    sharers = Counter(key for prefix in prefixes for key in prefix.keys)
    for prefix in prefixes:
        pairs = enumerate(itertools.pairwise([*map(sharers.__getitem__, prefix.keys), 1]), 1)
        prefix.marks |= {depth for depth, (here, deeper) in pairs if here > deeper}
