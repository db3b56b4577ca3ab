"""Presents a stored quantised matrix as tensors: the arrays that a model holds, or its values in float32."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import NoReturn

import numpy as np

from hla_jax.checkpoint.regions import Runs, format_ranges
from hla_jax.checkpoint.shards import DTYPES, FP8, StoredTensor, dtype_name
from hla_jax.errors import CheckpointError
from hla_jax.families.layout import Shape
from hla_jax.families.quantised.scheme import Scheme
from hla_jax.families.quantised.values import decode

_STEP_VALUES = 1 << 24  # unpacked at once, which bounds the scratch memory
_SCALES = "scale", "row_scale"


@dataclasses.dataclass(frozen=True, slots=True)
class StoredMatrix:
    """The tensors of a quantised matrix, or of a stack of them, by the names that its scheme gives them."""

    name: str
    shape: Shape
    scheme: Scheme
    tensors: Mapping[str, StoredTensor]

    def array(self, attribute: str) -> StoredTensor:
        """Returns one of the arrays of the scheme's encoding."""
        stored, encoding = self.tensors[self.scheme.packings[attribute].name], self.scheme.encoding
        dtype = (
            stored.dtype if self.scheme.is_verbatim(attribute) else dtype_name(encoding.dtype_of(attribute))
        )
        shape = encoding.arrays[attribute].shape_for(self.shape)
        size = math.prod(shape) * DTYPES[dtype].itemsize
        return _Array(stored.name, shape, dtype, stored.file, 0, size, self, attribute)

    def decoded(self) -> StoredTensor:
        file = next(iter(self.tensors.values())).file
        return _Decoded(self.name, self.shape, "F32", file, 0, 4 * math.prod(self.shape), self)

    def read_array(self, attribute: str, rows: range, columns: range) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):  # such scales are refused next
            values = self.scheme.read(attribute, self, self.shape, rows, columns)
        self.check(attribute, values, rows, columns)
        return values

    def check(self, attribute: str, values: np.ndarray, rows: range, columns: range) -> None:
        """Refuses a box of an array that has a NaN or an infinity, or whose extras contradict it."""
        dtype = self.tensors[name := self.scheme.packings[attribute].name].dtype
        if dtype == FP8:
            if values.max() == 255 or values.view(np.int8).max() == 127:
                self.refuse(name, "it holds an FP8 code for NaN")
        elif attribute in _SCALES and dtype == "U8":
            if values.max() == 255:
                self.refuse(name, "scale byte 255 stands for NaN")
        elif attribute in _SCALES and not np.isfinite(values).all():
            self.refuse(name, "a scale is not finite")
        if attribute == "scale":
            self.scheme.check(self, rows, columns)

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> np.ndarray:
        return read_box(self.tensors[name], rows, columns)

    def dtype(self, name: str) -> str | None:
        return stored.dtype if (stored := self.tensors.get(name)) else None

    def size(self, name: str) -> int | None:
        return math.prod(stored.shape) if (stored := self.tensors.get(name)) else None

    def refuse(self, name: str, reason: str) -> NoReturn:
        raise CheckpointError(f"{self.tensors[name].name} in {self.tensors[name].file} is invalid: {reason}")


def read_box(tensor: StoredTensor, rows: range | None = None, columns: range | None = None) -> np.ndarray:
    """Reads a box of a tensor, whose last axis is the columns. A vector or a scalar is one column."""
    whole = tuple(map(range, _rows_and_columns(tensor.shape)))
    box = whole[0] if rows is None else rows, whole[1] if columns is None else columns
    values = np.empty((len(box[0]), len(box[1])), DTYPES[tensor.dtype])
    if values.size:
        tensor.read_into(values, format_ranges(box, whole))
    return values


def read_calibration(tensors: Iterable[StoredTensor]) -> dict[str, np.ndarray]:
    """Reads the extras of these tensors' matrices that cannot be computed again."""
    matrices = (each.matrix for each in tensors if isinstance(each, _Array) and each.attribute == "packed")
    return {
        matrix.tensors[extra.name].name: matrix.read(extra.name)
        for matrix in matrices
        for extra in matrix.scheme.extras
        if extra.is_copied and extra.name in matrix.tensors
    }


@dataclasses.dataclass(frozen=True, slots=True)
class _Computed(StoredTensor):
    matrix: StoredMatrix

    def compute(self, rows: range, columns: range) -> np.ndarray:
        raise NotImplementedError

    def read_into(self, target: np.ndarray, runs: Runs | None = None) -> None:
        starts, length = runs or Runs(np.array([0]), target.size)
        rows, columns = self._box(starts, length)
        by_run, is_box = target.reshape(-1, length), len(rows) * len(columns) == target.size
        box = by_run.reshape(len(rows), -1) if is_box else np.empty((len(rows), len(columns)), target.dtype)
        step = max(1, _STEP_VALUES // len(columns))
        for first in range(0, len(rows), step):
            box[first : first + step] = self.compute(rows[first : first + step], columns)
        for run, start in () if is_box else zip(by_run, starts.tolist(), strict=True):
            row, column = divmod(start, self.shape[-1])
            run[:] = box.reshape(-1)[(row - rows.start) * len(columns) + column - columns.start :][:length]

    def _box(self, starts: np.ndarray, length: int) -> tuple[range, range]:
        """Returns the smallest box that has all these runs."""
        width = self.shape[-1]
        rows, offsets = range(starts[0] // width, -(-(starts[-1] + length) // width)), starts % width
        end = offsets.max() + length
        return rows, range(offsets.min(), end) if end <= width else range(width)


@dataclasses.dataclass(frozen=True, slots=True)
class _Array(_Computed):
    attribute: str

    def compute(self, rows: range, columns: range) -> np.ndarray:
        return self.matrix.read_array(self.attribute, rows, columns)

    def read_into(self, target: np.ndarray, runs: Runs | None = None) -> None:
        matrix, scheme = self.matrix, self.matrix.scheme
        if not scheme.is_verbatim(self.attribute):
            return _Computed.read_into(self, target, runs)
        matrix.tensors[scheme.packings[self.attribute].name].read_into(target, runs)
        return matrix.check(self.attribute, target, *self._box(*(runs or Runs(np.array([0]), target.size))))


@dataclasses.dataclass(frozen=True, slots=True)
class _Decoded(_Computed):
    def compute(self, rows: range, columns: range) -> np.ndarray:
        matrix, arrays = self.matrix, {}
        nth, row = np.divmod(np.arange(rows.start, rows.stop), self.shape[-2])
        for attribute, array in matrix.scheme.encoding.arrays.items():
            *_, height, width = array.shape_for(self.shape)
            own = nth * height + row // (array.block[0] or self.shape[-2])
            values = matrix.read_array(attribute, range(own[0], own[-1] + 1), range(width))
            arrays[attribute] = values[own - own[0]] if array.block[0] else values
        return decode(matrix.scheme.encoding, arrays, self.shape[-1])[:, columns.start : columns.stop]


def _rows_and_columns(shape: Shape) -> tuple[int, int]:
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape), 1)
