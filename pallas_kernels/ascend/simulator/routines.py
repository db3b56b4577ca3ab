"""The library routines that a kernel calls, found by their names."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pallas_kernels.ascend.simulator.errors import SimulationError

TYPE = r"(?:bool|half|float|bfloat16_t|u?int\d+_t)"


class Routine(NamedTuple):
    function: Callable[..., Any]
    arity: int
    """It takes this many of the call's arguments, from the first. A memref among the rest is scratch."""


Maker = Callable[..., Routine]


class Library:
    def __init__(self) -> None:
        self.makers: dict[str, Maker] = {}

    def named(self, pattern: str) -> Callable[[Maker], Maker]:
        """Registers what makes the routines whose names match. It is given the pattern's groups."""
        return lambda maker: self.makers.setdefault(pattern, maker)


def resolve(name: str, libraries: Sequence[Library]) -> Routine:
    for library in libraries:
        for pattern, maker in library.makers.items():
            if found := re.fullmatch(pattern, name):
                return maker(*found.groups())
    raise SimulationError(f"unknown routine {name}")
