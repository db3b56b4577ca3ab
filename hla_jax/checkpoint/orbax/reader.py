"""Reads any part of a tensor from the chunks that hold it, and checks each chunk."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hla_jax.checkpoint.orbax.arrays import SavedArray, checksum, chunk_at, chunk_grid
from hla_jax.checkpoint.orbax.manifest import (
    MANIFEST,
    ArrayRecord,
    PieceRecord,
    data_bytes,
    piece_folder,
    read_manifest,
    record_path,
    well_formed,
)
from hla_jax.checkpoint.orbax.pieces import matrix_of
from hla_jax.checkpoint.regions import Runs
from hla_jax.checkpoint.shards import INTEGERS, Contents, StoredTensor, tensors_in
from hla_jax.errors import CheckpointError, is_integer

_OPEN_ARRAYS = 64


class _Array(NamedTuple):
    piece: Path
    key: str
    record: ArrayRecord
    open: Callable[[Path, str], SavedArray]

    def chunks(self, tensor: StoredTensor, places: Sequence[tuple[int, int, int]]) -> Iterator[np.ndarray]:
        """Yields the chunks at these grid positions, and verifies each checksum."""
        shape, sides = self.record.shape, self.record.chunk
        try:
            saved = self.open(self.piece, self.key)
            if (list(saved.shape), saved.dtype) != (shape, matrix_of(tensor).dtype):
                raise OSError(None, f"{self.key} has another shape or type than its record")
            boxes = (chunk_at(at, shape, sides) for at in places)
            for at, values in zip(places, saved.read(boxes), strict=True):
                if checksum(values) != self.record.crc32[at]:
                    raise CheckpointError(f"{tensor.name} in {self.piece} is damaged: its checksum is wrong")
                yield values
        except OSError as cause:
            raise CheckpointError(f"cannot read {tensor.name} from {self.piece}: {cause.strerror}") from None


@dataclasses.dataclass(frozen=True, slots=True)
class _OrbaxTensor(StoredTensor):
    arrays: list[tuple[_Array, int]]  # the arrays that hold its rows, in order, and its index in each stack

    def read_into(self, target: np.ndarray, runs: Runs | None = None) -> None:
        starts, length = runs or Runs(np.array([0]), target.size)
        if self.dtype in INTEGERS:
            starts, length = starts * target.itemsize, length * target.itemsize
            target = target.reshape(-1).view(np.uint8)
        width = self.arrays[0][0].record.shape[2] if self.arrays else matrix_of(self).columns
        rows, offsets = np.divmod(starts, width)
        first, aligned = int(offsets[0]), (offsets == offsets[0]).all()
        if aligned and first + length <= width:
            self._read(target.reshape(-1, length), rows, range(first, first + length))
        elif aligned and first == length % width == 0:
            rows = np.add.outer(rows, np.arange(length // width)).reshape(-1)
            self._read(target.reshape(-1, width), rows, range(width))
        else:  # the weight's rows are not the tensor's
            rows = np.arange(rows[0], -(-(starts[-1] + length) // width))
            self._read(span := np.empty((len(rows), width), target.dtype), rows, range(width))
            for run, start in zip(target.reshape(-1, length), starts - rows[0] * width, strict=True):
                run[:] = span.reshape(-1)[start : start + length]

    def _read(self, target: np.ndarray, rows: np.ndarray, columns: range) -> None:
        """`rows` must be ascending."""
        for array, nth in self.arrays:
            top, (depth, height, width) = array.record.first_row, array.record.chunk
            begin, end = np.searchsorted(rows, [top, top + array.record.shape[1]])
            if begin == end:
                continue
            bands, in_band = np.divmod(rows[begin:end] - top, height)
            strips = range(columns.start // width, -(-columns.stop // width))
            places = list(itertools.product([nth // depth], np.unique(bands).tolist(), strips))
            for (_, band, strip), chunk in zip(places, array.chunks(self, places), strict=True):
                low, high = np.searchsorted(bands, [band, band + 1])
                picked = slice(None) if high - low == height else in_band[low:high]
                left, right = max(columns.start, strip * width), min(columns.stop, (strip + 1) * width)
                values = chunk[nth % depth, picked, left - strip * width : right - strip * width]
                target[begin + low : begin + high, left - columns.start : right - columns.start] = values


def read_orbax(folder: Path) -> Contents:
    """Lists a checkpoint's tensors, and checks that its pieces exist and hold them all."""
    manifest, opener = read_manifest(folder), functools.lru_cache(_OPEN_ARRAYS)(SavedArray)
    tensors = {
        name: _OrbaxTensor(name, each.shape, each.dtype, folder, each.start, each.size, [])
        for name, each in tensors_in(folder, manifest.headers).items()
    }
    next_row = dict.fromkeys(tensors, 0)
    for number, piece in enumerate(manifest.pieces):
        with well_formed(record_path(folder, number)):
            _require_files(place := piece_folder(folder, number), piece)
            for key, record in piece.arrays.items():
                array = _Array(place, key, _with_checksum_grid(record), opener)
                count, rows, columns = record.shape
                for nth, name in zip(range(count), record.tensors, strict=True):
                    if name not in tensors:
                        raise ValueError(f"it lists {name}, which is in no header that {MANIFEST} lists")
                    if record.first_row != next_row[name] or columns not in _widths(tensors[name]):
                        raise ValueError(f"its part of {name} does not fit the rest")
                    tensors[name].arrays.append((array, nth))
                    next_row[name] += rows
    for name, tensor in tensors.items():
        rows, columns, _ = matrix_of(tensor)
        if tensor.size and next_row[name] * _widths(tensor)[0] != rows * columns:
            raise CheckpointError(f"{name} is missing, or a part of it is, from the pieces in {folder}")
    return Contents(manifest.headers, manifest.index_file, tensors)


def _widths(tensor: _OrbaxTensor) -> list[int]:
    """Returns the columns that a tensor's next array may have. Early releases put integers in one column."""
    if tensor.arrays:
        return [tensor.arrays[0][0].record.shape[2]]
    return [matrix_of(tensor).columns, *[1] * (tensor.dtype in INTEGERS)]


def _with_checksum_grid(record: ArrayRecord) -> ArrayRecord:
    if not is_integer(record.first_row) or not all(
        is_integer(size) and size > 0 for size in (*record.shape, *record.chunk)
    ):
        raise ValueError("its sizes are not whole numbers")
    grid = chunk_grid(record.shape, record.chunk)
    return record._replace(crc32=np.array(record.crc32, np.uint32).reshape(grid))


def _require_files(piece: Path, record: PieceRecord) -> None:
    try:
        size = data_bytes(piece)
    except OSError as cause:
        raise CheckpointError(f"cannot read {cause.filename}: {cause.strerror}") from None
    if size < record.size:
        names = [name for array in record.arrays.values() for name in array.tensors]
        problem = f"is cut short, at {size:,} of {record.size:,} bytes" if size else "is absent"
        others = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        raise CheckpointError(f"the piece {piece} {problem}: it holds {names[0]}{others}")
