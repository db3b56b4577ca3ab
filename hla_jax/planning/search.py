"""Ranks the meshes that some chips can form."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from hla_jax.layers.placement import mesh_problem
from hla_jax.planning.chips import Chip
from hla_jax.planning.inventory import Inventory
from hla_jax.planning.roofline import Roofline
from hla_jax.planning.working import working_bytes
from hla_jax.planning.workload import Workload
from sharding.degrees import Degrees

RANKED_TOKENS = 1024  # meshes are ranked by the time to a reply of this length
_PROCESS_BYTES = 450_000_000  # on a CPU: Python, JAX and the compiled steps


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes on the fullest chip."""

    weights: int
    cache: int  # the KV cache: latents, keys and values
    state: int  # recurrent state
    working: int  # an estimate; the others are exact

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.state + self.working


@dataclasses.dataclass(frozen=True)
class MeshPlan:
    mesh: str | None  # as `load` takes it; None is one device
    memory: Memory
    fits: bool
    first_token_seconds: float  # a roofline estimate, for one prompt of the whole context
    token_seconds: float  # a roofline estimate, for each sequence while the whole batch decodes

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"memory": vars(self.memory) | {"total": self.memory.total}}


@dataclasses.dataclass(frozen=True)
class Search:
    inventory: Inventory
    chip: Chip
    work: Workload

    def meshes(self, devices: int) -> Iterator[Degrees]:
        """Yields the valid meshes with ep=1, since `sp` does the same work as `ep`."""
        every = (degrees for degrees in Degrees.candidates(devices) if degrees.ep == 1)
        return (degrees for degrees in every if not mesh_problem(self.inventory.config, degrees))

    def memory(self, degrees: Degrees) -> Memory:
        inventory, work = self.inventory, self.work
        pages, itemsize = work.pages(inventory.page_tokens(degrees)), np.dtype(inventory.pool).itemsize
        working = working_bytes(inventory.config, work.prefill(degrees), inventory.backend, itemsize)
        working += _PROCESS_BYTES * (self.chip.name == "cpu")
        stages = []
        for stage, layers in enumerate(degrees.runs(len(inventory.config.layers))):
            weights, cache, state = inventory.outer_bytes(degrees, stage), 0, 0
            for index, count in inventory.kinds(layers).items():
                weights += count * inventory.share(index, degrees).bytes
                cache += count * pages * inventory.cache_share(index, degrees).page_bytes
                state += count * work.batch * inventory.cache_share(index, degrees).state_bytes
            stages.append((weights, cache, state, working))
        return Memory(*(self.chip.devices * size for size in max(stages, key=sum)))

    def fits(self, degrees: Degrees) -> bool:
        return self.memory(degrees).total <= self.chip.memory

    def estimate(self, degrees: Degrees) -> MeshPlan:
        memory, roofline = self.memory(degrees), Roofline(self.inventory, self.chip, self.work)
        name = str(degrees) if degrees.devices > 1 else None
        times = (roofline.first_token, roofline.per_token)
        return MeshPlan(name, memory, memory.total <= self.chip.memory, *(time(degrees) for time in times))

    def best(self, devices: int) -> list[MeshPlan]:
        """Returns the meshes that fit, fastest first, or else the one that comes nearest."""
        totals = {degrees: self.memory(degrees).total for degrees in self.meshes(devices)}
        fitting = [degrees for degrees, total in totals.items() if total <= self.chip.memory]
        return sorted(
            map(self.estimate, fitting or [min(totals, key=totals.__getitem__)]),
            key=lambda each: each.first_token_seconds + RANKED_TOKENS * each.token_seconds,
        )

    def fewest_chips(self, least: int = 1) -> int | None:
        whole = self.memory(Degrees())
        needed = (whole.weights + whole.cache + whole.state) / self.chip.devices / self.chip.memory
        counts = (count for count in self.chip.counts if count >= max(least, needed))
        return next((n for n in counts if any(map(self.fits, self.meshes(n * self.chip.devices)))), None)

    def most_that_fits(self, degrees: Degrees, field: str) -> int:
        """Returns the largest `context` or `batch` below the workload's that fits, or 0."""
        low, high = 0, getattr(self.work, field)
        while high - low > 1:
            middle = (low + high) // 2
            fits = self.with_work(**{field: middle}).fits(degrees)
            low, high = (middle, high) if fits else (low, middle)
        return low

    def with_work(self, **changes: Any) -> "Search":
        return dataclasses.replace(self, work=dataclasses.replace(self.work, **changes))
