"""Runs the programs of a grid, one after another, on the units of one core."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels.ascend import hivm as hivm_text
from pallas_kernels.ascend.simulator import ir
from pallas_kernels.ascend.simulator.errors import SimulationError
from pallas_kernels.ascend.simulator.memory import POISON, GlobalArray, Memory
from pallas_kernels.ascend.simulator.memrefs import WORKSPACE
from pallas_kernels.ascend.simulator.translate import Translation, UnitProgram

_FLAGS = 16
_CUBE, _VECTOR = "AIC", "AIV"
_BUFFERS = {_CUBE: ("cbuf", "cc"), _VECTOR: ("ub",)}


@dataclasses.dataclass(frozen=True)
class Counts:
    """The bytes that a launch moved from and to each of its arrays."""

    loaded: list[int]
    stored: list[int]


class Record(NamedTuple):
    name: str
    counts: Counts


_core_lock = threading.Lock()
_recordings: dict[object, list[Record]] = {}


def launch(hivm: str, grid: Sequence[int], arrays: Sequence[np.ndarray]) -> Counts:
    """Simulates a kernel. `arrays` are its inputs, then its outputs, which are written in place."""
    memories = [GlobalArray(f"array {place}", array) for place, array in enumerate(arrays)]
    with _core_lock, np.errstate(all="ignore"):
        kernel = _cached_kernel(hivm)
        kernel.run([*map(int, grid), 1, 1, 1][: max(3, len(grid))], memories)
    counts = Counts([memory.loaded for memory in memories], [memory.stored for memory in memories])
    for records in list(_recordings.values()):
        records.append(Record(kernel.name, counts))
    return counts


@contextlib.contextmanager
def recording() -> Iterator[list[Record]]:
    """Yields a list that collects a `Record` of every launch, from any thread."""
    key = object()
    try:
        yield _recordings.setdefault(key, [])
    finally:
        del _recordings[key]


class _Flags:
    """One unit's synchronisation flags. The cube unit signals both vector units, and waits for both."""

    def __init__(self) -> None:
        self.incoming: list[list[int]] = []
        self.outgoing: list[list[int]] = []
        self.signals = 0

    def connect(self, peer: "_Flags") -> None:
        for sender, receiver in ((self, peer), (peer, self)):
            sender.outgoing.append(counters := [0] * _FLAGS)
            receiver.incoming.append(counters)

    def signal(self, flag: int) -> None:
        self.signals += 1
        for counters in self.outgoing:
            counters[flag] += 1

    def take(self, flag: int) -> bool:
        for counters in self.incoming:
            if not counters[flag]:
                return False
        for counters in self.incoming:
            counters[flag] -= 1
        return bool(self.incoming)


@functools.cache
def _buffer(name: str, size: int, unit: int) -> Memory:
    """Returns a unit's on-chip buffer. All kernels share it, and keep views of it between launches."""
    return Memory.poisoned(name, size)


class _Kernel:
    def __init__(self, hivm: str) -> None:
        module = ir.parse(hivm)
        self.name = module.find(r'sym_name = "([^"]*)"')
        functions = module.regions[0].operations
        entries = {f.find(r"func_core_type<(\w+)>"): f for f in functions if "hacc.entry" in f.text}
        if not entries or not entries.keys() <= _BUFFERS.keys():
            raise SimulationError(f"kernel {self.name} has unknown kinds of entry: {list(entries)}")
        sizes, used = hivm_text.buffer_sizes(hivm), hivm_text.buffer_use(hivm)
        workspace = Memory.poisoned("the workspace", hivm_text.workspace_bytes(hivm))
        self._used = [workspace.bytes]
        self._full_buffers: list[np.ndarray] = []
        self._units: list[tuple[UnitProgram, int]] = []
        for kind in sorted(entries):  # the cube comes first
            with self._named_errors():
                translation = Translation(entries[kind], workspace.bytes.size)
                self._array_count = translation.array_count
                for number in range(2 if kind == _VECTOR and _CUBE in entries else 1):
                    names = {space: hivm_text.BUFFERS[space] for space in _BUFFERS[kind]}
                    buffers = {space: _buffer(name, sizes[name], number) for space, name in names.items()}
                    self._full_buffers += [buffer.bytes for buffer in buffers.values()]
                    self._used += [buffer.bytes[: used[buffer.name]] for buffer in buffers.values()]
                    self._units.append((translation.bind({WORKSPACE: workspace, **buffers}), number))

    def run(self, grid: Sequence[int], arrays: Sequence[GlobalArray]) -> None:
        with self._named_errors():
            if len(arrays) != self._array_count or len(grid) != 3:
                raise SimulationError(f"it takes {self._array_count} arrays, and a grid of at most 3 axes")
            for block in range(math.prod(grid)):
                for memory in self._used if block else self._used[:1] + self._full_buffers:
                    memory.fill(POISON)
                self._run_block(block, [*arrays, *grid])

    def _run_block(self, block: int, arguments: Sequence[object]) -> None:
        flags = [_Flags() for _ in self._units]
        for vector in flags[1:]:
            flags[0].connect(vector)
        running = [
            program(block, number, own, *arguments)
            for (program, number), own in zip(self._units, flags, strict=True)
        ]
        if block % 2:  # a missing flag shows in one order or the other
            running.reverse()
        signals = 0
        while running := [unit for unit in running if next(unit, "finished") is None]:
            before, signals = signals, sum(own.signals for own in flags)
            if signals == before:
                raise SimulationError(f"deadlock in program {block}: a unit waits for a flag that none sets")

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except SimulationError as error:
            raise SimulationError(f"kernel {self.name}: {error}") from None
        except IndexError as error:
            raise SimulationError(f"kernel {self.name}: access outside a buffer: {error}") from error
        except (ValueError, ZeroDivisionError) as error:
            raise SimulationError(f"kernel {self.name}: {error}") from error


_cached_kernel = functools.lru_cache(maxsize=1024)(_Kernel)
