"""The ways in which one stored tensor lays out a grid of codes, scales or zero points."""

import math
from dataclasses import dataclass
from typing import ClassVar, NoReturn, Protocol

import numpy as np

from hla_jax.families.layout import Shape
from hla_jax.families.quantised.values import pack_int4
from pallas_kernels.matmul.integer_formats import INT4_OFFSET

MODEL_FLOAT = ""
"""As a dtype, it stands for the float type of the model's other weights."""
OUTPUTS, INPUTS = -2, -1


class Tensors(Protocol):
    """The tensors of one quantised matrix, by the last part of their names, such as "weight_scale"."""

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> np.ndarray:
        """Reads a box of a tensor, whose last axis is the columns. A vector or a scalar is one column."""

    def dtype(self, name: str) -> str | None:
        """Returns a tensor's safetensors dtype, or None if there is no such tensor."""

    def size(self, name: str) -> int | None:
        """Returns a tensor's number of elements, or None if there is no such tensor."""

    def refuse(self, name: str, reason: str) -> NoReturn: ...


@dataclass(frozen=True)
class Plain:
    """One element for each value. The other packings derive from it."""

    other_dtypes: ClassVar[tuple[str, ...]] = ()
    """What files may have besides `dtype`. Any type of float always serves for another."""
    name: str
    dtype: str = MODEL_FLOAT
    transposed: bool = False

    def shape_for(self, grid: Shape) -> Shape:
        return grid[::-1] if self.transposed else grid

    def fits(self, stored: Shape, grid: Shape) -> bool:
        return stored == self.shape_for(grid) or (not self.transposed and (*stored, 1) == grid)

    def read(self, tensors: Tensors, rows: range, columns: range) -> np.ndarray:
        if self.transposed:
            return tensors.read(self.name, columns, rows).T
        return tensors.read(self.name, rows, columns)

    def read_int4(self, tensors: Tensors, rows: range, columns: range) -> np.ndarray:
        """Reads codes from an even column on, as the bytes of `pk.Int4`."""
        return pack_int4(self.read(tensors, rows, columns))

    def pack(self, values: np.ndarray, tensors: Tensors) -> np.ndarray:
        """Returns the stored tensor for a whole grid. It reverses `read`."""
        return values.T if self.transposed else values


@dataclass(frozen=True, kw_only=True)
class Words(Plain):
    """Signed integers of `bits` bits, several to a word, from the low end."""

    bits: int = 4
    along: int
    """The axis whose neighbours share a word: `OUTPUTS` or `INPUTS`."""
    bias: int
    """What is added to a value, modulo 2^bits. With 0, values are in two's complement."""
    lanes: tuple[int, ...] = ()
    """Which of the neighbours each field of a word holds. By default they are in order."""

    @property
    def _lanes(self) -> tuple[int, ...]:
        return self.lanes or tuple(range(int(self.dtype[1:]) // self.bits))

    def shape_for(self, grid: Shape) -> Shape:
        sizes = list(grid)
        sizes[self.along] = -(-sizes[self.along] // len(self._lanes))
        return super().shape_for(tuple(sizes))

    def fits(self, stored: Shape, grid: Shape) -> bool:
        return stored == self.shape_for(grid)

    def read(self, tensors: Tensors, rows: range, columns: range) -> np.ndarray:
        box, count = [rows, columns], len(self._lanes)
        wanted = box[self.along]
        box[self.along] = range(wanted.start // count, -(-wanted.stop // count))
        words = np.ascontiguousarray(super().read(tensors, *box))
        sizes = list(words.shape)
        sizes[self.along] *= count
        fields = np.empty(sizes, np.uint8)
        for nth, lane in enumerate(self._lanes):
            fields[self._at(slice(lane, None, count))] = words >> nth * self.bits
        spare = 8 - self.bits  # shifting up drops the next field, and shifting down extends the sign
        values = (fields - np.uint8(self.bias) << spare).view(np.int8) >> spare
        return values[self._at(slice(wanted.start % count, wanted.start % count + len(wanted)))]

    def read_int4(self, tensors: Tensors, rows: range, columns: range) -> np.ndarray:
        count = len(self._lanes)
        if (self.along, self.bias, self.lanes) != (INPUTS, INT4_OFFSET, ()):
            return super().read_int4(tensors, rows, columns)
        # Such words, being little-endian, already are those bytes.
        words = Plain.read(self, tensors, rows, range(columns.start // count, -(-columns.stop // count)))
        return np.ascontiguousarray(words).view(np.uint8)[:, columns.start % count // 2 :][
            :, : -(-len(columns) // 2)
        ]

    def pack(self, values: np.ndarray, tensors: Tensors) -> np.ndarray:
        count, size = len(self._lanes), int(self.dtype[1:]) // 8
        padding = [(0, 0)] * values.ndim
        padding[self.along] = 0, -values.shape[self.along] % count
        fields = np.pad(values.view(np.uint8) + np.uint8(self.bias) & (1 << self.bits) - 1, padding)
        words = np.zeros(fields[self._at(slice(0, None, count))].shape, f"u{size}")
        for nth, lane in enumerate(self._lanes):
            words |= fields[self._at(slice(lane, None, count))].astype(words.dtype) << nth * self.bits
        return super().pack(words.view(f"i{size}"), tensors)

    def _at(self, index: slice) -> tuple:
        return (..., index) if self.along == INPUTS else (..., index, slice(None))


@dataclass(frozen=True)
class WholeNumbers(Plain):
    """Zero points that are stored as floats."""

    def read(self, tensors: Tensors, rows: range, columns: range) -> np.ndarray:
        values = super().read(tensors, rows, columns).astype(np.float32)
        if not (np.clip(np.rint(values), -128, 127) == values).all():
            tensors.refuse(self.name, "its zero points must be whole numbers from -128 to 127")
        return values.astype(np.int8)


@dataclass(frozen=True, kw_only=True)
class Scalar(Plain):
    """One value for the whole matrix. Each row gets a copy, so that rows can be split and stacked."""

    shape: Shape = (1,)
    reciprocal: bool = False

    def shape_for(self, grid: Shape) -> Shape:
        return self.shape

    def fits(self, stored: Shape, grid: Shape) -> bool:
        return math.prod(stored) == 1

    def read(self, tensors: Tensors, rows: range, columns: range) -> np.ndarray:
        value = tensors.read(self.name)
        return np.broadcast_to(1 / divisor(tensors, self.name) if self.reciprocal else value, (len(rows), 1))

    def pack(self, values: np.ndarray, tensors: Tensors) -> np.ndarray:
        return 1 / values.flat[:1] if self.reciprocal else values.flat[:1]


@dataclass(frozen=True, kw_only=True)
class GroupIndex(Plain):
    """The group of each column, as in GPTQ's `g_idx`. Its values are the columns, sorted by their group."""

    group: int

    def shape_for(self, grid: Shape) -> Shape:
        return grid[-1:]

    def read(self, tensors: Tensors, rows: range, columns: range) -> np.ndarray:
        groups = tensors.read(self.name).reshape(-1)
        order = np.argsort(groups, kind="stable")
        if (groups[order] != np.arange(len(order)) // self.group).any():
            tensors.refuse(self.name, f"each of its groups must have {self.group} columns")
        return order[None, columns.start : columns.stop].astype(np.int32)

    def pack(self, values: np.ndarray, tensors: Tensors) -> np.ndarray:
        return np.argsort(values.reshape(-1)) // self.group


def divisor(tensors: Tensors, name: str) -> np.ndarray:
    """Reads a tensor by which scales are divided."""
    values = tensors.read(name).astype(np.float32)
    if not (np.isfinite(values) & (values != 0)).all():
        tensors.refuse(name, "a scale is divided by it, so it must be finite and not zero")
    return values
