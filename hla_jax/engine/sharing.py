"""Which prefix a request can start from, and where it should leave snapshots for others."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hla_jax.cache.block_manager import BlockManager

_RUNG_RATIO = 4


@dataclass
class Prefix:
    """The whole pages that come before all that a request wants to know. Depths are in pages."""

    keys: list[bytes] = field(default_factory=list)
    marks: set[int] = field(default_factory=set)
    """The depths at which it takes a snapshot."""
    published: int = 0
    """How deep the tree has its pages."""

    def in_common(self, other: "Prefix") -> int:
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
    """A prompt's end, and ever longer ways back: the next question on a document forks before that end."""
    yield depth
    distance = _RUNG_RATIO
    while distance * _RUNG_RATIO <= depth:
        yield depth - distance
        distance *= _RUNG_RATIO


def mark_forks(prefixes: Sequence[Prefix]) -> None:
    """Where they part from each other."""
    sharers = Counter(key for prefix in prefixes for key in prefix.keys)
    for prefix in prefixes:
        pairs = enumerate(itertools.pairwise([*map(sharers.__getitem__, prefix.keys), 1]), 1)
        prefix.marks |= {depth for depth, (here, deeper) in pairs if here > deeper}
