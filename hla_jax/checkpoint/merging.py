"""A stored tensor with LoRA updates, which are added as it is read."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hla_jax.checkpoint.lora_modules import Factors
from hla_jax.checkpoint.regions import Runs
from hla_jax.checkpoint.shards import DTYPES, StoredTensor

_BLOCK_VALUES = 1 << 20


class Update(NamedTuple):
    factors: Callable[[], Factors]
    transposed: bool = False
    """An embedding's update is stored as that of its transpose."""
    start: int = 0
    """The flat index of the matrix, in a tensor that stacks several experts."""


def merged_tensor(base: StoredTensor, updates: Sequence[Update]) -> StoredTensor:
    """Returns `base + scale * B A`, computed in float64 and held in float32."""
    return _MergedTensor(base.name, base.shape, "F32", base.file, 0, 4 * math.prod(base.shape), base, updates)


@dataclasses.dataclass(frozen=True, slots=True)
class _MergedTensor(StoredTensor):
    base: StoredTensor
    updates: Sequence[Update]

    def read_into(self, target: np.ndarray, runs: Runs | None = None) -> None:
        starts, length = runs or Runs(np.array([0]), target.size)
        self.base.read_into(base := np.empty(target.shape, DTYPES[self.base.dtype]), runs)
        target[...] = base
        for update in self.updates:
            _add(target.reshape(-1, length), starts - update.start, update.factors(), update.transposed)


def _add(by_run: np.ndarray, starts: np.ndarray, factors: Factors, transposed: bool) -> None:
    """Adds an update to runs of values. `starts` count from the matrix's first value, and may lie outside."""
    (a, b, scale), length = factors, by_run.shape[1]
    first, end = max(starts[0], 0), min(starts[-1] + length, len(b) * a.shape[1])
    if first >= end:
        return
    a, b = a.astype(np.float64), scale * b.astype(np.float64)
    left, right = (a.T, b.T) if transposed else (b, a)
    # Every slice is cut from the same blocks of rows, so that a weight has the same bits on any mesh.
    rows = max(1, _BLOCK_VALUES // right.shape[1])
    size = rows * right.shape[1]
    for block in range(first // size, -(-end // size)):
        update, low = (left[block * rows :][:rows] @ right).reshape(-1), block * size
        for nth in range(*np.searchsorted(starts, [low - length + 1, low + len(update)])):
            offset = starts[nth] - low
            by_run[nth, max(-offset, 0) : len(update) - offset] += update[max(offset, 0) : offset + length]
