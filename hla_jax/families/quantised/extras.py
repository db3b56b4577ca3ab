"""Tensors that are stored beside a quantised matrix, and that the model does not hold."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hla_jax.families.layout import Shape
from hla_jax.families.quantised.packing import MODEL_FLOAT, Plain, Tensors
from hla_jax.families.quantised.values import Arrays
from hla_jax.layers.quantised import Encoding


@dataclass(frozen=True)
class Extra:
    """A small tensor of calibration, such as an input's scale. It is copied when a model is saved.

    The subclasses are tensors that follow from the matrix, and are computed again instead.
    """

    is_copied: ClassVar[bool] = True
    name: str
    dtype: str = MODEL_FLOAT
    usual: bool = True
    """Whether the format's own writer stores it. It may be absent all the same, unless it is `required`."""
    required: bool = False
    shape: tuple[int | None, ...] = (1,)
    """None stands for the matrix's number of rows."""

    def shape_for(self, encoding: Encoding, matrix: Shape) -> Shape:
        return tuple(matrix[-2] if size is None else size for size in self.shape)

    def fits(self, stored: Shape, encoding: Encoding, matrix: Shape) -> bool:
        size = math.prod(self.shape_for(encoding, matrix))
        return not self.required or stored in ((size,), (size, 1)) or math.prod(stored) == size == 1

    def check(self, tensors: Tensors, encoding: Encoding, rows: range, groups: range) -> None:
        """Refuses values that would change the matrix, in the part that goes with these scales."""

    def make(self, tensors: Tensors, encoding: Encoding, arrays: Arrays, matrix: Shape) -> np.ndarray:
        return tensors.read(self.name)


@dataclass(frozen=True, kw_only=True)
class Zeros(Extra):
    """The zero points of a symmetric format."""

    is_copied = False
    packing: Plain

    def shape_for(self, encoding: Encoding, matrix: Shape) -> Shape:
        return self.packing.shape_for(encoding.arrays["scale"].shape_for(matrix))

    def fits(self, stored: Shape, encoding: Encoding, matrix: Shape) -> bool:
        return self.packing.fits(stored, encoding.arrays["scale"].shape_for(matrix))

    def check(self, tensors: Tensors, encoding: Encoding, rows: range, groups: range) -> None:
        if self.packing.read(tensors, rows, groups).any():
            tensors.refuse(self.name, "the weights are declared symmetric, but it shifts them")

    def make(self, tensors: Tensors, encoding: Encoding, arrays: Arrays, matrix: Shape) -> np.ndarray:
        return self.packing.pack(np.zeros(arrays["scale"].shape, np.int8), tensors)


def zeros(packing: Plain, usual: bool = True) -> Zeros:
    return Zeros(packing.name, packing.dtype, usual, packing=packing)


@dataclass(frozen=True)
class GroupsInOrder(Extra):
    """A `g_idx` which says that each group is a run of columns."""

    is_copied = False

    def shape_for(self, encoding: Encoding, matrix: Shape) -> Shape:
        return matrix[-1:]

    def fits(self, stored: Shape, encoding: Encoding, matrix: Shape) -> bool:
        return stored == matrix[-1:]

    def check(self, tensors: Tensors, encoding: Encoding, rows: range, groups: range) -> None:
        stored = tensors.read(self.name).reshape(-1)
        if (stored != self.make(tensors, encoding, {}, stored.shape)).any():
            tensors.refuse(self.name, "it reorders the columns, which the config does not declare")

    def make(self, tensors: Tensors, encoding: Encoding, arrays: Arrays, matrix: Shape) -> np.ndarray:
        return np.arange(matrix[-1]) // (encoding.block[1] or matrix[-1])


@dataclass(frozen=True)
class MatrixShape(Extra):
    is_copied = False

    def shape_for(self, encoding: Encoding, matrix: Shape) -> Shape:
        return (len(matrix),)

    def fits(self, stored: Shape, encoding: Encoding, matrix: Shape) -> bool:
        return stored == (len(matrix),)

    def make(self, tensors: Tensors, encoding: Encoding, arrays: Arrays, matrix: Shape) -> np.ndarray:
        return np.array(matrix)
