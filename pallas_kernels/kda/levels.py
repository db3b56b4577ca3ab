"""Groups a chunk's token pairs into levels, so that each pair's decay factors without overflow."""

import numpy as np


def level_masks(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns two stacks of 0/1 masks: the log-decays to sum, and the token pairs of each level.

    Level n has the pairs j < i on opposite sides of the middle of a block of 2^(n + 1) tokens. Their
    decay is that from j to the middle times that from the middle to i. Neither factor exceeds 1, and
    no sum is subtracted from another, so any decay is exact. The last two sums are those from the
    chunk's start and to its end, and the last pairs are the diagonal.
    """
    i, j = np.ogrid[:size, :size]
    sums, pairs = [], []
    for half in 1 << np.arange(size.bit_length() - 1):
        upper = i // half % 2 == 1
        sums.append((i // half == j // half) & np.where(upper, j <= i, j > i))
        pairs.append(upper & (j // half == i // half - 1))
    return np.array([*sums, j <= i, j > i], np.float32), np.array([*pairs, i == j], np.float32)
