"""A plan: as data, as text, as a table in a notebook, and as a picture."""

import dataclasses
import os
from typing import Any

from hla_jax.display import Block, Displayable, Table, new_figure, save_figure
from hla_jax.memory import format_bytes
from hla_jax.planning.chips import Chip
from hla_jax.planning.compiled import Compiled
from hla_jax.planning.search import Memory, MeshPlan

_HEADERS = "Mesh", "Weights", "Cache", "State", "Working", "Total", "First token", "Per token"
_CAVEAT = "Sizes are for the fullest chip. Times are roofline estimates: lower bounds, not measurements."


@dataclasses.dataclass(frozen=True, repr=False)
class Plan(Displayable):
    family: str
    chip: Chip
    chips: int
    context: int
    batch: int
    dtype: str
    meshes: tuple[MeshPlan, ...]
    """The best few meshes, fastest first. If none fits, the one that comes nearest."""
    remedies: tuple[str, ...]
    """The changes that would make the model fit, if no mesh does."""
    by_context: dict[int, Memory]
    """The memory at each context length, on the first mesh."""
    compiled: Compiled | None = None

    @property
    def mesh(self) -> str | None:
        return self.meshes[0].mesh

    @property
    def memory(self) -> Memory:
        return self.meshes[0].memory

    @property
    def fits(self) -> bool:
        return self.meshes[0].fits

    @property
    def excess_bytes(self) -> int:
        """The bytes by which the fullest chip is too small."""
        return max(0, self.memory.total - int(self.chip.memory))

    def as_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("family", "chips", "context", "batch", "dtype")},
            **{name: getattr(self, name) for name in ("fits", "excess_bytes", "mesh")},
            "chip": vars(self.chip).copy(),
            "remedies": list(self.remedies),
            "times_are": "roofline estimates",
            "meshes": [mesh.as_dict() for mesh in self.meshes],
            "compiled": self.compiled and dataclasses.asdict(self.compiled),
        }

    @property
    def verdict(self) -> str:
        sequences = f"{self.batch:,} sequence{'s' * (self.batch > 1)} of {self.context:,} tokens"
        workload = f"{self.family} with {sequences}, in {self.dtype}"
        memory = format_bytes(self.chip.memory)
        chips = f"{self.chips:,} {self.chip.name} chip{'s' * (self.chips > 1)} of {memory}"
        if self.fits:
            return f"{workload}, fits {chips}."
        options, short = ", or ".join(self.remedies), format_bytes(self.excess_bytes)
        remedies = f"It would fit {options}" if self.remedies else "No count of these would do"
        return f"{workload}, does not fit {chips}: the fullest is {short} short. {remedies}."

    def _blocks(self) -> list[Block]:
        blocks: list[Block] = [self.verdict, Table(_HEADERS, list(map(_row, self.meshes))), _CAVEAT]
        if self.compiled:
            blocks.append("\n".join(self.compiled.lines(self.chip.memory, self.memory.total)))
        return blocks

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Returns a Matplotlib figure of memory against context. With a `path`, it is also saved."""
        figure = new_figure()
        axes, parts = figure.subplots(), ("weights", "state", "working", "cache")
        sizes = [[getattr(memory, part) / 1e9 for memory in self.by_context.values()] for part in parts]
        axes.stackplot(list(self.by_context), sizes, labels=parts, alpha=0.8)
        axes.axhline(self.chip.memory / 1e9, color="black", linestyle="--", label="the chip's memory")
        axes.axvline(self.context, color="black", linestyle=":", label="this plan")
        xlabel = f"Context of each sequence, in a batch of {self.batch:,}"
        axes.set(xscale="log", xlabel=xlabel, ylabel="GB per chip")
        title = f"{self.family} on {self.chips:,} {self.chip.name}: {self.mesh or 'one device'}"
        axes.set_title(title, parse_math=False)
        figure.legend(loc="outside right upper")
        return save_figure(figure, path)


def _row(each: MeshPlan) -> tuple[str, ...]:
    sizes = map(format_bytes, (*dataclasses.astuple(each.memory), each.memory.total))
    times = f"{each.first_token_seconds:,.2f} s", f"{1000 * each.token_seconds:,.2f} ms"
    return each.mesh or "one device", *sizes, *times
