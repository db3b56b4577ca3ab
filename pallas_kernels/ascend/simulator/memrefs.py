"""Follows memrefs while a kernel is translated, so that an array is made only where one is accessed."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pallas_kernels.ascend.simulator.errors import SimulationError
from pallas_kernels.ascend.simulator.ir import MemrefType, Operation, memref_type
from pallas_kernels.ascend.simulator.source import Scalar, Source, variables_in

WORKSPACE = "workspace"
_DYNAMIC = -(2**63)


@dataclasses.dataclass(frozen=True)
class Memref:
    memory: str  # an on-chip buffer's name, `WORKSPACE`, or the variable that holds a global array
    dtype: np.dtype[Any]
    base: Scalar  # in bytes, while the offset and the strides count elements
    offset: Scalar
    shape: tuple[Scalar, ...]
    strides: tuple[Scalar, ...]

    @property
    def is_global(self) -> bool:
        return bool(variables_in(self.memory))

    @property
    def fields(self) -> tuple[Scalar, ...]:
        return self.memory, self.base, self.offset, *self.shape, *self.strides

    def with_fields(self, fields: Sequence[Scalar]) -> "Memref":
        memory, base, offset, *sides = fields
        rank = len(self.shape)
        return Memref(str(memory), self.dtype, base, offset, tuple(sides[:rank]), tuple(sides[rank:]))

    def element(self, source: Source, indices: Sequence[Scalar]) -> "Memref":
        offset = source.sum(self.offset, *map(source.product, indices, self.strides))
        return dataclasses.replace(self, offset=offset, shape=(), strides=())

    def array(self, source: Source, written: bool = False) -> str:
        """Returns a Python expression that views this memref as an array, or as `Bits`."""
        packed = self.dtype == np.bool_
        unit = 1 if packed else self.dtype.itemsize
        start = source.sum(source.product(self.base, 8 if packed else 1), source.product(self.offset, unit))
        strides = [source.product(stride, unit) for stride in self.strides]
        place = f"{start}, {_tuple(self.shape or [1])}, {_tuple(strides or [unit])}"
        if self.is_global:
            return f"{self.memory}.{'target' if written else 'source'}({source.refer(self.dtype)}, {place})"
        view = self.memory + (f".bits({place})" if packed else f".view({source.refer(self.dtype)}, {place})")
        if key := ", ".join(variables_in(place)):
            return f"{source.once(f'Views(lambda {key}: {view})')}[{key}]"
        return source.once(view)


def translate(source: Source, operation: Operation, operands: Sequence[Any]) -> Memref:
    """Translates an operation that makes a memref without accessing memory."""
    kind = memref_type(operation.result_types[0])
    parent, dynamic = operands[0], iter(operands[1:])
    match operation.name:
        case "memref.cast" | "memref.memory_space_cast":
            return dataclasses.replace(parent)
        case "hivm.hir.bitcast" if kind.dtype.itemsize == parent.dtype.itemsize:
            return dataclasses.replace(parent, dtype=kind.dtype)
        case "hivm.hir.pointer_cast" if kind.space != "gm" and len(operands) == 1 + kind.shape.count(None):
            memory, base = kind.space, parent
        case "memref.view":
            memory, base = parent.memory, source.sum(parent.base, parent.offset, next(dynamic))
        case "memref.reinterpret_cast":
            (offset,), shape, strides = _layout(operation, dynamic)
            return Memref(parent.memory, kind.dtype, parent.base, offset, shape, strides)
        case "memref.subview":
            return _subview(source, parent, operation, dynamic)
        case "memref.collapse_shape":
            return _collapsed(source, parent, operation)
        case "memref.expand_shape":
            shape = _mixed(operation, "static_output_shape", dynamic)
            strides = tuple(
                source.product(stride, *shape[axis + 1 : group[-1] + 1])
                for group, stride in zip(_groups(operation), parent.strides, strict=True)
                for axis in group
            )
            return dataclasses.replace(parent, shape=shape, strides=strides or (1,) * len(shape))
        case _:
            raise SimulationError(f"unknown operation {operation.name}")
    shape = tuple(next(dynamic) if size is None else size for size in kind.shape)
    dense = (source.product(*shape[axis + 1 :]) for axis in range(len(shape)))
    return Memref(memory, kind.dtype, base, kind.offset or 0, shape, _strides(kind, dense))


def _strides(kind: MemrefType, computed: Iterable[Scalar]) -> tuple[Scalar, ...]:
    return tuple(own if given is None else given for own, given in zip(computed, kind.strides, strict=True))


def _subview(source: Source, parent: Memref, operation: Operation, dynamic: Iterator[Scalar]) -> Memref:
    kind = memref_type(operation.result_types[0])
    offsets, sizes, steps = _layout(operation, dynamic)
    axes = list(zip(sizes, map(source.product, steps, parent.strides), strict=True))
    # A subview may drop axes of size 1. Which of them it drops changes no address.
    kept: list[tuple[Scalar, Scalar]] = []
    for wanted in kind.shape:
        while axes[0][0] == 1 and wanted != 1 and len(kept) + len(axes) > len(kind.shape):
            del axes[0]
        kept.append(axes.pop(0))
    shape = tuple(size for size, _ in kept)
    strides = _strides(kind, (stride for _, stride in kept))
    return dataclasses.replace(parent.element(source, offsets), shape=shape, strides=strides)


def _collapsed(source: Source, parent: Memref, operation: Operation) -> Memref:
    groups, kind = _groups(operation), memref_type(operation.result_types[0])
    shape = tuple(source.product(*(parent.shape[axis] for axis in group)) for group in groups)
    innermost = (max([axis for axis in group if parent.shape[axis] != 1] or group) for group in groups)
    strides = _strides(kind, (parent.strides[axis] for axis in innermost))
    return dataclasses.replace(parent, shape=shape, strides=strides)


def _layout(operation: Operation, dynamic: Iterator[Scalar]) -> list[tuple[Scalar, ...]]:
    return [_mixed(operation, f"static_{part}", dynamic) for part in ("offsets", "sizes", "strides")]


def _mixed(operation: Operation, attribute: str, dynamic: Iterator[Scalar]) -> tuple[Scalar, ...]:
    numbers = map(int, re.findall(r"-?\d+", operation.find(attribute + r" = array<i64([^>]*)>")))
    return tuple(next(dynamic) if number == _DYNAMIC else number for number in numbers)


def _groups(operation: Operation) -> list[list[int]]:
    groups = re.findall(r"\[([\d, ]+)\]", operation.find(r"reassociation = (\[[][\d, ]*\])"))
    return [list(map(int, group.split(","))) for group in groups]


def _tuple(items: Sequence[Scalar]) -> str:
    return f"({', '.join(map(str, items))},)"
