"""The library routines that a kernel calls, found by their names."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pallas_kernels.ascend.simulator.errors import SimulationError

TYPE = r"(?:bool|half|float|bfloat16_t|u?int\d+_t)"


class Routine(NamedTuple):
    function: Callable[..., Any]
    arity: int  # how many of the call's leading arguments it takes; a memref among the rest is scratch


Factory = Callable[..., Routine]


class Library:
    def __init__(self) -> None:
        self.factories: dict[str, Factory] = {}

    def named(self, pattern: str) -> Callable[[Factory], Factory]:
        """Registers a factory for the routines whose names match. It is called with the pattern's groups."""
        return lambda factory: self.factories.setdefault(pattern, factory)


def resolve(name: str, libraries: Sequence[Library]) -> Routine:
    for library in libraries:
        for pattern, factory in library.factories.items():
            if found := re.fullmatch(pattern, name):
                return factory(*found.groups())
    raise SimulationError(f"unknown routine {name}")
