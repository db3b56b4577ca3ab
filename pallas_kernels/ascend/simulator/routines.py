"""The library routines that a kernel calls, found by their names."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from pallas_kernels.ascend.simulator.errors import SimulationError

TYPE = r"(?:bool|half|float|bfloat16_t|u?int\d+_t)"


class Routine(NamedTuple):
    function: Callable[..., Any]
    arity: int
    """It takes this many of the call's arguments, from the first. A memref among the rest is scratch."""


Maker = Callable[..., Routine]
_MAKERS: list[tuple[re.Pattern[str], Maker]] = []


def named(pattern: str) -> Callable[[Maker], Maker]:
    """Registers what makes the routines whose names match. It is given the pattern's groups."""

    def register(maker: Maker) -> Maker:
        _MAKERS.append((re.compile(pattern), maker))
        return maker

    return register


def resolve(name: str) -> Routine:
    for pattern, maker in _MAKERS:
        if found := pattern.fullmatch(name):
            return maker(*found.groups())
    raise SimulationError(f"unknown routine {name}")
