"""Splits tensors into pieces that fit in memory, and stacks those of equal shape within each."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from hla_jax.checkpoint.regions import Runs
from hla_jax.checkpoint.shards import DTYPES, INTEGERS, StoredTensor

PIECE_BYTES = 128 << 20
_PIECE_TENSORS = 4096
_ROUND_ROWS = 256  # Orbax's chunks divide an array evenly, so a cut must leave it divisors


class Matrix(NamedTuple):
    """The 2-D form in which a tensor is stored."""

    rows: int
    columns: int
    dtype: np.dtype

    @property
    def row_bytes(self) -> int:
        return self.columns * self.dtype.itemsize


class Stack(NamedTuple):
    """Tensors that are stored as one array, `[tensors, rows, columns]`."""

    tensors: list[StoredTensor]
    rows: range

    def read(self) -> np.ndarray:
        _, columns, dtype = matrix_of(self.tensors[0])
        array = np.empty((len(self.tensors), len(self.rows), columns), dtype)
        for tensor, target in zip(self.tensors, array, strict=True):
            tensor.read_into(target, Runs(np.array([self.rows.start * columns]), target.size))
        return array

    @property
    def size(self) -> int:
        return len(self.tensors) * len(self.rows) * matrix_of(self.tensors[0]).row_bytes


def matrix_of(tensor: StoredTensor) -> Matrix:
    """Takes the last axis as columns. A vector is one column, as are the bytes of an unknown dtype.

    Signed integers are stored as their bytes too, but a matrix of them keeps its rows.
    """
    if tensor.dtype not in DTYPES or (tensor.dtype in INTEGERS and len(tensor.shape) < 2):
        return Matrix(tensor.size, 1, np.dtype(np.uint8))
    if tensor.dtype in INTEGERS:
        row_bytes = tensor.shape[-1] * DTYPES[tensor.dtype].itemsize
        return Matrix(math.prod(tensor.shape[:-1]), row_bytes, np.dtype(np.uint8))
    if len(tensor.shape) < 2:
        return Matrix(math.prod(tensor.shape), 1, DTYPES[tensor.dtype])
    return Matrix(math.prod(tensor.shape[:-1]), tensor.shape[-1], DTYPES[tensor.dtype])


def split_rows(tensor: StoredTensor) -> Iterator[Stack]:
    """Splits a tensor into runs of rows that each fit a piece. An empty tensor has none."""
    if tensor.size:
        matrix = matrix_of(tensor)
        step = max(1, PIECE_BYTES // matrix.row_bytes)
        if _ROUND_ROWS < step < matrix.rows:
            step -= step % _ROUND_ROWS
        for start in range(0, matrix.rows, step):
            yield Stack([tensor], range(start, min(start + step, matrix.rows)))


def plan_pieces(tensors: Iterable[StoredTensor]) -> list[list[Stack]]:
    """Packs tensors in the natural order of their names, so that a device's experts lie together."""
    pieces: list[dict[object, Stack]] = [{}]
    size = count = 0
    for tensor in sorted(tensors, key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(9), each.name)):
        for cut in split_rows(tensor):
            if count and (size + cut.size > PIECE_BYTES or count == _PIECE_TENSORS):
                pieces.append({})
                size = count = 0
            kind = tensor.dtype, matrix_of(tensor), cut.rows
            pieces[-1].setdefault(kind, Stack([], cut.rows)).tensors.append(tensor)
            size, count = size + cut.size, count + 1
    return [list(piece.values()) for piece in pieces if piece]
