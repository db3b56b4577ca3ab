"""The engine's time. The processes of a mesh must take the same steps, so they agree on it."""

import time

import jax
import numpy as np
from jaxtyping import Int

from sharding.transfers import min_over_processes

_TICKS, _WORD = 1_000_000, 2**31  # ticks in a second, and in the lower word of a stamp


class Clock:
    """Counts seconds from the engine's start. Where processes differ, the least value holds."""

    def __init__(self, on_mesh: bool) -> None:
        self._is_shared = on_mesh and jax.process_count() > 1
        self.agreed(0)  # waits for the other processes, so that all start counting together
        self._start = time.monotonic()
        self._stamped: float | None = None

    def now(self) -> float:
        return self.agreed(time.monotonic() - self._start)

    def recent(self) -> float:
        """Returns the time that came with the last step's results, which saves asking the other processes."""
        stamped, self._stamped = self._stamped, None
        return self.now() if stamped is None else stamped

    def agreed(self, value: float) -> float:
        """Returns the least of all processes' values of a measurement."""
        return min_over_processes(round(value * _TICKS)) / _TICKS if self._is_shared else value

    def stamp(self) -> Int[np.ndarray, " 2"]:
        """Returns this process's own time, for a step to carry to the others."""
        return np.array(divmod(round((time.monotonic() - self._start) * _TICKS), _WORD), np.int32)

    def receive(self, stamps: Int[np.ndarray, "devices 2"]) -> None:
        if self._is_shared:
            self._stamped = min(high * _WORD + low for high, low in stamps.tolist()) / _TICKS
