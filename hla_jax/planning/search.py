"""Ranks the meshes that some chips can form."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from hla_jax.engine.disaggregation import PIECES_PER_STEP
from hla_jax.engine.handover import bytes_under_way
from hla_jax.planning.chips import Chip
from hla_jax.planning.inventory import Inventory
from hla_jax.planning.roofline import Roofline
from hla_jax.planning.working import penalty_table_bytes, working_bytes
from hla_jax.planning.workload import Workload
from sharding.degrees import Degrees

RANKED_TOKENS = 1024  # meshes are ranked by the time until the whole batch has replies of this length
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
    """What a mesh needs, and its roofline estimates."""

    mesh: str | None  # as `load` takes it; None is one device
    memory: Memory
    fits: bool
    first_token_seconds: float  # for one prompt of the whole context
    token_seconds: float  # for each sequence, while the whole batch decodes
    chips: int
    devices: int
    prefill_tokens_per_chip_second: float  # while all of the batch's prompts are read
    decode_tokens_per_chip_second: float

    @property
    def degrees(self) -> Degrees:
        return Degrees.parse(self.mesh or "tp=1")

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"memory": vars(self.memory) | {"total": self.memory.total}}


@dataclasses.dataclass(frozen=True)
class Search:
    inventory: Inventory
    chip: Chip
    work: Workload
    headroom: float = 0.0
    phase: Literal["prefill", "decode", "both"] = "both"
    """The work that the mesh is ranked by."""
    partner: Degrees | None = None
    """The mesh of the other phase. Both get the same `EngineConfig`."""

    def meshes(self, devices: int) -> Iterator[Degrees]:
        """Yields the valid meshes in which every rank has a whole sequence."""
        return (each for each in self.inventory.meshes(devices) if each.dp <= self.work.prompts)

    def device_tokens(self, degrees: Degrees) -> int:
        """Returns the `EngineConfig.device_tokens` that gives each rank room for its sequences."""
        pages = ((each, self.inventory.page_tokens(each)) for each in (degrees, self.partner) if each)
        return max(each.dp * self.work.pages(each, page) * page for each, page in pages)

    def reserved(self, degrees: Degrees) -> Workload:
        """Returns the workload, with the size of the cache that the engine is given."""
        return dataclasses.replace(self.work, cache_tokens=self.device_tokens(degrees))

    def memory(self, degrees: Degrees) -> Memory:
        inventory, work = self.inventory, self.reserved(degrees)
        pages, slots = work.pages(degrees, inventory.page_tokens(degrees)), work.slots(degrees)
        itemsize = np.dtype(inventory.pool).itemsize
        shapes = {work.prefill(degrees, inventory.page_axis(degrees), prompts) for prompts in (1, slots)}
        layers = [inventory.config.layers[index] for index in inventory.layer_counts]
        working = max(
            working_bytes(inventory.config, layers, each, inventory.backend, itemsize) for each in shapes
        )
        working += _PROCESS_BYTES * (self.chip.name == "cpu")
        if self.phase != "both":
            handed_over = work.batch * sum(inventory.sequence_bytes(work.context))
            working += min(handed_over, bytes_under_way(PIECES_PER_STEP))
        if self.phase != "prefill":
            working += penalty_table_bytes(inventory.config, degrees, inventory.backend, slots)
        waiting = 2 * slots * (self.phase == "prefill")  # prompts whose state is yet to be handed over
        stages = (
            (weights, pages * page_bytes, slots * state_bytes, working + waiting * state_bytes)
            for weights, page_bytes, state_bytes in inventory.stages(degrees)
        )
        return Memory(*(self.chip.devices * size for size in max(stages, key=sum)))

    def fits(self, degrees: Degrees) -> bool:
        return self.memory(degrees).total <= self.chip.usable(self.headroom)

    def estimate(self, degrees: Degrees) -> MeshPlan:
        work, roofline = self.work, Roofline(self.inventory, self.chip, self.work)
        chips, token = degrees.devices // self.chip.devices, roofline.per_token(degrees)
        first = roofline.prefill(degrees, 1)
        every = first if work.prompts == 1 else roofline.prefill(degrees, work.prompts)
        rates = work.prompts * work.context / every / chips, work.batch / token / chips
        name, memory = str(degrees) if degrees.devices > 1 else None, self.memory(degrees)
        fits = memory.total <= self.chip.usable(self.headroom)
        return MeshPlan(name, memory, fits, first, token, chips, degrees.devices, *rates)

    def best(self, chips: int) -> list[MeshPlan]:
        """Returns the meshes that fit, fastest first, or else the one that comes nearest."""
        totals = {each: self.memory(each).total for each in self.meshes(chips * self.chip.devices)}
        fitting = [each for each, total in totals.items() if total <= self.chip.usable(self.headroom)]
        return sorted(map(self.estimate, fitting or [min(totals, key=totals.__getitem__)]), key=self._seconds)

    def fewest_chips(self, least: int = 1) -> int | None:
        whole = self.memory(Degrees())
        needed = (whole.total - whole.working) / self.chip.devices / max(1, self.chip.usable(self.headroom))
        counts = (count for count in self.chip.counts if count >= max(least, needed))
        return next((n for n in counts if any(map(self.fits, self.meshes(n * self.chip.devices)))), None)

    def with_work(self, **changes: Any) -> "Search":
        return dataclasses.replace(self, work=dataclasses.replace(self.work, **changes))

    def _seconds(self, mesh: MeshPlan) -> float:
        prefill = self.work.prompts * self.work.context / mesh.chips / mesh.prefill_tokens_per_chip_second
        decode = RANKED_TOKENS * mesh.token_seconds
        return {"prefill": prefill, "decode": decode, "both": prefill + decode}[self.phase]
