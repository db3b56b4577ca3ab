"""Ranks the meshes that some chips can form."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from hla_jax.engine.disaggregation import PIECES_PER_STEP
from hla_jax.engine.handover import bytes_under_way
from hla_jax.engine.speculation.backoff import DraftBudget
from hla_jax.planning.chips import Chip
from hla_jax.planning.inventory import Inventory, StageShare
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
class DraftMemory:
    """The bytes that a draft adds to a chip of the last pipeline stage. `Memory` includes them."""

    weights: int  # with `pp`, a copy of the embedding too
    cache: int  # the draft's pages
    state: int  # what it keeps for each sequence, such as the ring of a sliding window
    replay: int  # the inputs of the drafted rows, which are kept in every recurrent layer
    working_copy: int  # one layer's state of the sequences that have drafts
    taps: int  # the hidden states that the draft reads, in the largest step

    @property
    def working(self) -> int:
        return self.replay + self.working_copy + self.taps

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
        settings = inventory.backend, itemsize, self._most_drafted(degrees)[1]
        working = max(working_bytes(inventory.config, layers, each, *settings) for each in shapes)
        working += _PROCESS_BYTES * (self.chip.name == "cpu")
        if self.phase != "both":
            handed_over = work.batch * sum(inventory.sequence_bytes(work.context))
            working += min(handed_over, bytes_under_way(PIECES_PER_STEP))
        if self.phase != "prefill":
            working += penalty_table_bytes(inventory.config, degrees, inventory.backend, slots)
        waiting = 2 * slots * (self.phase == "prefill")  # prompts whose state is yet to be handed over

        def sizes(stage: StageShare) -> tuple[int, ...]:
            own = working + waiting * stage.state_bytes + sum(self._verifying(degrees, stage))
            return stage.weight_bytes, pages * stage.page_bytes, slots * stage.state_bytes, own

        fullest = max(map(sizes, inventory.stages(degrees)), key=sum)
        return Memory(*(self.chip.devices * size for size in fullest))

    @functools.cached_property
    def draft_budget(self) -> DraftBudget | None:
        speculation, on_cpu = self.inventory.speculation, self.chip.name.lower() == "cpu"
        return speculation.budget(self.inventory.engine, on_cpu) if speculation else None

    def draft_memory(self, degrees: Degrees) -> DraftMemory:
        inventory, work = self.inventory, self.reserved(degrees)
        pages, own = work.pages(degrees, inventory.page_tokens(degrees)), inventory.draft_share(degrees)
        held = own.weight_bytes, pages * own.page_bytes, work.slots(degrees) * own.state_bytes
        last = next(stage for stage in inventory.stages(degrees) if stage.is_last)
        return DraftMemory(*(self.chip.devices * size for size in (*held, *self._verifying(degrees, last))))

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

    def _most_drafted(self, degrees: Degrees) -> tuple[int, int]:
        """Bounds a step's sequences with drafts, and their drafted rows. A prefill mesh verifies none."""
        if not (budget := self.draft_budget) or self.phase == "prefill":
            return 0, 0
        drafting = budget.most_drafting(self.work.slots(degrees))
        return drafting, budget.drafted_rows(drafting, self.work.step_tokens)

    def _verifying(self, degrees: Degrees, stage: StageShare) -> tuple[int, int, int]:
        """Counts the `replay`, `working_copy` and `taps` of `DraftMemory`, on a device of a stage."""
        if not self.inventory.speculation:
            return 0, 0, 0
        (drafting, rows), each = self._most_drafted(degrees), stage.replay
        # A step's rows are kept until it has left the last stage, and each stage may have a step.
        steps = min(degrees.pp, self.work.slots(degrees)) if rows else 0
        tokens = self.work.prefill(degrees, self.inventory.page_axis(degrees)).tokens * stage.is_last
        taps = tokens * self.inventory.tap_row_bytes
        return steps * (rows * each.row + each.fixed), drafting * each.working_copy, taps

    def _seconds(self, mesh: MeshPlan) -> float:
        prefill = self.work.prompts * self.work.context / mesh.chips / mesh.prefill_tokens_per_chip_second
        decode = RANKED_TOKENS * mesh.token_seconds
        return {"prefill": prefill, "decode": decode, "both": prefill + decode}[self.phase]
