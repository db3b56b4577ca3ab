"""Prefix caching: a request's page hashes, and where it takes snapshots of its recurrent state."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hla_jax.cache.block_manager import BlockManager

_SPACING_RATIO = 4


@dataclass
class Prefix:
    """The full pages before the first position whose logits a request needs. Depths are in pages."""

    keys: list[bytes] = field(default_factory=list)
    marks: set[int] = field(default_factory=set)  # the depths at which the request takes a snapshot
    published: int = 0  # how many of the pages are in the prefix tree

    def common_depth(self, other: "Prefix") -> int:
        depths = range(min(len(self.keys), len(other.keys)))
        return bisect.bisect(depths, False, key=lambda nth: self.keys[nth] != other.keys[nth])

    def passes(self, key: bytes, depth: int) -> bool:
        return self.keys[depth - 1 : depth] == [key]

    def next_mark(self, depth: int) -> int | None:
        return min((mark for mark in self.marks if mark > depth), default=None)

    def publish(self, block_manager: BlockManager, pages: Sequence[int], depth: int) -> None:
        for nth in range(self.published, min(depth, len(self.keys))):
            block_manager.publish(self.keys[nth], pages[nth])
            self.published = nth + 1


def end_marks(depth: int) -> Iterator[int]:
    """Yields pages to snapshot: a prompt's last, then exponentially earlier ones, where others may fork."""
    yield depth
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
