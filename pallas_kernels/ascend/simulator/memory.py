"""Byte-addressed memories, and views of them that are checked against their bounds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pallas_kernels.ascend.simulator.errors import SimulationError

POISON = 0xFF  # fills unwritten memory, and is NaN in every float type

Dims = tuple[int, ...]


class Bits:
    """A view of booleans, which a core packs eight to a byte. `start` and `strides` count bits."""

    def __init__(self, memory: "Memory", start: int, shape: Dims, strides: Dims) -> None:
        self.shape, self._strides, self._first = shape, strides, start % 8
        last = self._first + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        self.bytes = memory.view(np.dtype(np.uint8), start // 8, (0 if 0 in shape else last // 8 + 1,), (1,))
        own = self._within(np.empty(8 * self.bytes.size, np.uint8))
        self.fills_its_bytes = own.flags.c_contiguous and own.size == 8 * self.bytes.size

    def _within(self, unpacked: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, np.bool_, unpacked, self._first, self._strides)

    def read(self) -> np.ndarray:
        return self._within(np.unpackbits(self.bytes, bitorder="little"))

    def write(self, value: Any) -> None:
        if self.fills_its_bytes and getattr(value, "shape", None) == self.shape:
            unpacked = value
        else:
            unpacked = np.unpackbits(self.bytes, bitorder="little")
            self._within(unpacked)[...] = value
        self.bytes[:] = np.packbits(unpacked, bitorder="little")


class Memory:
    """A named buffer of bytes. `start` and `strides` count bytes in `view`, and bits in `bits`."""

    def __init__(self, name: str, content: np.ndarray) -> None:
        self.name = name
        self.bytes = content

    @classmethod
    def poisoned(cls, name: str, size: int) -> "Memory":
        return cls(name, np.full(size, POISON, np.uint8))

    def view(self, dtype: np.dtype[Any], start: int, shape: Dims, strides: Dims) -> np.ndarray:
        if 0 in shape:  # touches nothing, wherever it lies
            return np.empty([max(size, 0) for size in shape], dtype)
        try:
            if self.bytes.size:  # NumPy checks the bounds of every buffer but an empty one
                return np.ndarray(shape, dtype, self.bytes, start, strides)
        except (ValueError, TypeError, OverflowError):
            pass
        access = f"{dtype}{list(shape)} at byte {start:,} with strides {list(strides)}"
        raise SimulationError(f"access outside {self.name}, which has {self.bytes.size:,} bytes: {access}")

    def bits(self, start: int, shape: Dims, strides: Dims) -> Bits:
        return Bits(self, start, shape, strides)

    def cells(self, dtype: np.dtype[Any]) -> Any:
        """Views the whole buffer for scalar access. Integers are read as Python's `int`."""
        typed = self.bytes.view(dtype)
        return typed.data if dtype.kind == "i" else typed


class GlobalArray(Memory):
    """A kernel argument in global memory, which counts the bytes loaded and stored."""

    def __init__(self, name: str, array: np.ndarray) -> None:
        if not array.flags.c_contiguous:
            raise SimulationError(f"{name} is not contiguous")
        super().__init__(name, array.reshape(-1).view(np.uint8))
        self._writable = array.flags.writeable
        self.loaded = self.stored = 0

    def source(self, dtype: np.dtype[Any], start: int, shape: Dims, strides: Dims) -> np.ndarray:
        view = self.view(dtype, start, shape, strides)
        self.loaded += view.nbytes
        return view

    def target(self, dtype: np.dtype[Any], start: int, shape: Dims, strides: Dims) -> np.ndarray:
        if not self._writable and 0 not in shape:
            raise SimulationError(f"write to {self.name}, which is read-only")
        view = self.view(dtype, start, shape, strides)
        self.stored += view.nbytes
        return view


class Views(dict[Any, Any]):
    """Caches the views of one access in a kernel, keyed by the run-time values that they depend on."""

    _CAPACITY = 1024

    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make

    def __missing__(self, key: Any) -> Any:
        if len(self) >= self._CAPACITY:
            self.clear()
        view = self[key] = self._make(*key) if isinstance(key, tuple) else self._make(key)
        return view
