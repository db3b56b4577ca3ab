"""Parses HIVM, by way of MLIR's generic form, which has one operation on each line."""

import dataclasses
import functools
import math
import re
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from pallas_kernels.ascend import tools
from pallas_kernels.ascend.simulator.errors import SimulationError

_DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "index": np.int64,
}
_OPERATION = re.compile(r'(?:(%\w+)(?::(\d+))? = )?"([\w.]+)"\(([^)]*)\)(.*)')
_TYPE = re.compile(r"memref<.*?address_space<\w+>>|\w+")
_MEMREF = re.compile(
    r"memref<((?:[\d?]+x)*)(\w+)(?:, strided<\[(.*)\](?:, offset: (\S+))?>)?, #hivm.address_space<(\w+)>>"
)


@dataclasses.dataclass
class Block:
    arguments: list[str] = dataclasses.field(default_factory=list)
    operations: list["Operation"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    text: str  # the attributes, then the signature
    regions: list[Block] = dataclasses.field(default_factory=list)

    @property
    def operand_types(self) -> list[str]:
        return _TYPE.findall(self.text.rpartition(" : (")[2].partition(") -> ")[0])

    @property
    def result_types(self) -> list[str]:
        return _TYPE.findall(self.text.rpartition(") -> ")[2])

    def find(self, pattern: str) -> str:
        if not (found := re.search(pattern, self.text)):
            raise SimulationError(f"unknown form of the operation {self.name}: {self.text[:200]}")
        return found[1]


class MemrefType(NamedTuple):
    """A parsed memref type. None marks a dynamic offset, size or stride."""

    space: str
    dtype: np.dtype[Any]
    offset: int | None
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]


def dtype_of(name: str) -> np.dtype[Any]:
    if name not in _DTYPES:
        raise SimulationError(f"unknown type {name}")
    return np.dtype(_DTYPES[name])


@functools.cache
def memref_type(text: str) -> MemrefType:
    def numbers(words: list[str]) -> tuple[int | None, ...]:
        return tuple(None if word == "?" else int(word) for word in words if word)

    if not (found := _MEMREF.fullmatch(text)):
        raise SimulationError(f"unknown type {text}")
    sides, element, layout, offset, space = found.groups()
    shape = numbers(sides.split("x"))
    if layout is None:
        inner = [shape[axis + 1 :] for axis in range(len(shape))]
        strides = tuple(None if None in sizes else math.prod(n or 0 for n in sizes) for sizes in inner)
    else:
        strides = numbers(layout.split(", "))
    return MemrefType(space, dtype_of(element), numbers([offset or "0"])[0], shape, strides)


def parse(hivm: str) -> Operation:
    """Parses a module, with its affine expressions lowered to plain arithmetic."""
    done = tools.run(tools.OPTIMISER, "--lower-affine", "--mlir-print-op-generic", text=hivm)
    if done.returncode:
        raise SimulationError(f"{tools.OPTIMISER} cannot read the HIVM: {done.stderr.strip()[:300]}")
    stack = [Block()]
    for line in map(str.strip, done.stdout.splitlines()):
        if line.startswith("^"):
            stack[-1].arguments += re.findall(r"(%\w+):", line)
            continue
        if line.startswith("}"):
            stack.pop()
            stack[-1].operations[-1].text += line
        elif found := _OPERATION.match(line):
            result, count, name, operands, text = found.groups()
            results = [f"{result}#{i}" for i in range(int(count))] if count else [result] * bool(result)
            stack[-1].operations.append(Operation(name, results, re.findall(r"%[\w#]+", operands), text))
        elif line and not line.startswith("#"):
            raise SimulationError(f"unknown form of an operation: {line[:200]}")
        if line.endswith("({") or line == "}, {":
            stack[-1].operations[-1].regions.append(region := Block())
            stack.append(region)
    return stack[0].operations[0]
