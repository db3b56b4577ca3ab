"""Counters of the cache's tiers."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from hla_jax.errors import HlaError


@dataclass
class TierStats:
    """One tier's counters, summed over layers and this process's devices. A row is a token in one layer."""

    hits: int = 0
    """Rows that were asked of the tier and found there. A step asks for each once."""
    misses: int = 0
    bytes_moved: int = 0
    """Bytes copied into and out of the tier."""
    seconds_stalled: float = 0.0
    """Time that steps waited to get rows into the device, out of the host, or from and to the disk."""


@dataclass
class TierCounts:
    device: TierStats = field(default_factory=TierStats)
    host: TierStats = field(default_factory=TierStats)
    disk: TierStats = field(default_factory=TierStats)
    prefetched_rows: int = 0
    in_background: bool = False  # whether the device is busy meanwhile, so that nothing stalls
    failure: HlaError | None = None
    """The first disk error. The step goes on, so that all processes stay in step, and is then discarded."""

    @contextlib.contextmanager
    def timing(self, tier: TierStats) -> Iterator[None]:
        start = time.perf_counter()
        yield
        tier.seconds_stalled += 0 if self.in_background else time.perf_counter() - start
