"""Sums up the samples of one question: pass@k and the majority's vote."""

import collections
import math
from collections.abc import Sequence


def pass_at_k(samples: int, right: int, k: int) -> float:
    """Returns the chance that k of the samples, drawn without replacement, have a right one among them.

    This is the unbiased estimator of Chen et al. (2021).
    """
    return 1 - math.prod(max(samples - right - drawn, 0) / (samples - drawn) for drawn in range(k))


def majority(votes: Sequence[str | None]) -> int | None:
    """Returns the first sample with the commonest answer. The earliest wins a tie, and None abstains."""
    counts = collections.Counter(vote for vote in votes if vote is not None)
    return votes.index(counts.most_common(1)[0][0]) if counts else None
