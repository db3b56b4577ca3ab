"""Presents the arrays of a quantised matrix as the tensors in which its scheme stores them."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from hla_jax.checkpoint.regions import Runs
from hla_jax.checkpoint.shards import DTYPES, StoredTensor
from hla_jax.errors import CheckpointError
from hla_jax.families.layout import Tensor
from hla_jax.families.quantised.scheme import Form, Scheme, stored_name
from hla_jax.families.quantised.values import Arrays


@dataclasses.dataclass(frozen=True, slots=True)
class HeldMatrix:
    """A quantised matrix that is to be written."""

    matrix: Tensor
    scheme: Scheme
    arrays: Callable[[], Arrays]
    loaded: Mapping[str, Any]
    """The tensors of the checkpoint that it came from, if any."""
    calibration: Mapping[str, np.ndarray]

    def tensor(self, form: Form, tensor: Tensor) -> StoredTensor:
        size = math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize
        return _PackedTensor(tensor.name, tensor.shape, tensor.dtype, Path(), 0, size, self, form)

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> np.ndarray:
        return self.calibration[stored_name(self.matrix.name, name)]

    def dtype(self, name: str) -> str | None:
        return stored.dtype if (stored := self.loaded.get(stored_name(self.matrix.name, name))) else None

    def size(self, name: str) -> int | None:
        stored = self.loaded.get(stored_name(self.matrix.name, name))
        return math.prod(stored.shape) if stored else None

    def refuse(self, name: str, reason: str) -> NoReturn:
        raise CheckpointError(f"{stored_name(self.matrix.name, name)} cannot be written: {reason}")


@dataclasses.dataclass(frozen=True, slots=True)
class _PackedTensor(StoredTensor):
    held: HeldMatrix
    form: Form

    def read_into(self, target: np.ndarray, runs: Runs | None = None) -> None:
        """Reads a single run. It packs the whole matrix, which is far smaller than its floats would be."""
        (first,), held = runs.starts.tolist() if runs else [0], self.held
        with np.errstate(divide="ignore"):  # only the first process has a sharded weight's values
            values = held.scheme.pack(self.form, held, held.matrix.shape, held.arrays())
        stored = np.ascontiguousarray(values, DTYPES[self.dtype]).reshape(-1).view(target.dtype)
        target.reshape(-1)[:] = stored[first:][: target.size]
