"""The sizes to which steps are padded, so that few shapes are compiled."""

import itertools
from collections.abc import Iterable

HEAD_ROWS = (1, 16, 64)


def token_buckets(step_tokens: int) -> list[int]:
    sizes = itertools.chain((1, 4, 16, 64), (256 << doublings for doublings in itertools.count()))
    return [*itertools.takewhile(lambda size: size < step_tokens, sizes), step_tokens]


def sequence_buckets(most: int) -> list[int]:
    """Returns the counts to which the sequences that have drafts are padded."""
    return [*itertools.takewhile(lambda size: size < most, (4**power for power in itertools.count())), most]


def fitting(sizes: Iterable[int], count: int) -> int:
    return next(size for size in sizes if size >= count)


def max_unsplit(step_tokens: int, sequences: int) -> int:
    """Returns the largest bucket of a decode-only step. Splitting it would cost more than it saves."""
    return fitting(token_buckets(step_tokens), min(sequences, step_tokens))
