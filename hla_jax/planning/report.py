"""A plan: as data, as text, as a table in a notebook, and as a picture."""

import dataclasses
import os
from typing import Any

from hla_jax.display import Block, Displayable, Table, new_figure, save_figure
from hla_jax.engine.options import EngineConfig
from hla_jax.errors import ConfigError
from hla_jax.memory import format_bytes
from hla_jax.planning.chips import Chip
from hla_jax.planning.compiled import Compiled
from hla_jax.planning.handover import HandOver
from hla_jax.planning.search import DraftMemory, Memory, MeshPlan

_HEADERS = "Mesh", "Weights", "Cache", "State", "Working", "Total", "Full"
_TIME_HEADERS = "Mesh", "First token", "Per token", "Prefill tokens/s per chip", "Decode tokens/s per chip"
_PLAIN_FIELDS = (
    *("family", "chips", "devices", "context", "batch", "dtype", "quantization", "headroom"),
    *("fits", "excess_bytes", "mesh", "prefill_mesh"),
)
_CAVEAT = "Sizes are for the fullest chip. Times and rates are roofline estimates: bounds, not measurements."
_DRAFT_HEADERS = "Weights", "Cache", "State", "Replayed rows", "Working copy", "Taps", "Total"
_DRAFT_CAVEAT = (
    "The sizes above include the draft. Times and rates are those of plain decoding, since a draft's gain "
    "depends on how often it is right."
)


@dataclasses.dataclass(frozen=True)
class DraftPlan:
    kind: str
    tokens: int  # the most that are drafted at once
    memory: DraftMemory  # on the plan's first mesh

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"memory": vars(self.memory) | {"total": self.memory.total}}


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
    _: dataclasses.KW_ONLY
    headroom: float = 0.0
    """The share of each chip's memory that must stay free."""
    quantization: str | None = None
    engine_settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    prefill: MeshPlan | None = None
    """The separate mesh that reads the prompts. With one, `meshes` only decode, and `chips` counts both."""
    hand_over: HandOver | None = None
    never_run: tuple[str, ...] = ()
    """What this plan counts on, and has never run on its chip."""
    cautions: tuple[str, ...] = ()
    """What would keep this plan from loading, or slow it down."""
    draft: DraftPlan | None = None

    @property
    def mesh(self) -> str | None:
        return self.meshes[0].mesh

    @property
    def prefill_mesh(self) -> str | None:
        return str(self.prefill.degrees) if self.prefill else None

    @property
    def devices(self) -> int:
        """The number of devices that JAX sees on these chips."""
        return self.chips * self.chip.devices

    @property
    def memory(self) -> Memory:
        return self.meshes[0].memory

    @property
    def fits(self) -> bool:
        return self.meshes[0].fits and (self.prefill is None or self.prefill.fits)

    @property
    def usable_bytes(self) -> int:
        """A chip's memory without the headroom."""
        return self.chip.usable(self.headroom)

    @property
    def excess_bytes(self) -> int:
        """The bytes by which the fullest chip is too small, if the headroom is to stay free."""
        return max(0, self._fullest_bytes - self.usable_bytes)

    @property
    def engine(self) -> EngineConfig:
        """The settings with which `load` reserves what was planned."""
        return EngineConfig(**self.engine_settings)

    def as_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _PLAIN_FIELDS},
            "chip": vars(self.chip).copy(),
            "engine": self.engine_settings.copy(),
            "remedies": list(self.remedies),
            "never_run": list(self.never_run),
            "cautions": list(self.cautions),
            "times_are": "roofline estimates",
            "meshes": [mesh.as_dict() for mesh in self.meshes],
            "prefill": self.prefill and self.prefill.as_dict(),
            "hand_over": self.hand_over and dataclasses.asdict(self.hand_over),
            "compiled": self.compiled and dataclasses.asdict(self.compiled),
            "draft": self.draft and self.draft.as_dict(),
        }

    @property
    def verdict(self) -> str:
        model = f"{self.family} as {self.quantization}" if self.quantization else self.family
        cache = " with an 8-bit cache" if self.engine_settings.get("cache_bits") else ""
        sequences = f"{_counted(self.batch, 'sequence')} of {self.context:,} tokens"
        workload = f"{model} with {sequences}, in {self.dtype}{cache}"
        if self.draft:
            workload += f", with up to {_counted(self.draft.tokens, 'token')} drafted by {self.draft.kind}"
        chips = f"{_counted(self.chips, f'{self.chip.name} chip')} of {format_bytes(self.chip.memory)}"
        chips += f" ({_counted(self.devices, 'device')})"
        chips += f" with {100 * self.headroom:g}% kept free" * (self.headroom > 0)
        if self.fits:
            return f"{workload}, fits {chips}."
        options, short = ", or ".join(self.remedies), format_bytes(self.excess_bytes)
        remedies = f"It would fit {options}" if self.remedies else "No larger count would do"
        return f"{workload}, does not fit {chips}: the fullest is {short} short. {remedies}."

    @property
    def _fullest_bytes(self) -> int:
        return max(self.memory.total, self.prefill.memory.total if self.prefill else 0)

    def _blocks(self) -> list[Block]:
        rows = [(each, "decode" if self.prefill else "") for each in self.meshes]
        rows += [(self.prefill, "prefill")] if self.prefill else []
        blocks: list[Block] = [
            self.verdict,
            Table(_HEADERS, [(_name(*row), *_sizes(row[0], self.chip)) for row in rows]),
            Table(_TIME_HEADERS, [(_name(*row), *_times(*row)) for row in rows]),
        ]
        if self.prefill and (sent := self.hand_over):
            prefill, decode = (
                f"{_counted(each.chips, 'chip')} ({_counted(each.devices, 'device')})"
                for each in (self.prefill, self.meshes[0])
            )
            blocks.append(
                f"Prefill takes {prefill}, and decode {decode}.\nA sequence's hand-over sends "
                f"{format_bytes(sent.cache_bytes)} of cache and {format_bytes(sent.state_bytes)} of state, "
                f"in {1000 * sent.seconds:,.2f} ms."
            )
        if self.draft:
            sizes = *dataclasses.astuple(self.draft.memory), self.draft.memory.total
            label = "Draft, on the last stage" if self.meshes[0].degrees.pp > 1 else "Draft"
            blocks.append(Table((label, *_DRAFT_HEADERS), [(self.draft.kind, *map(format_bytes, sizes))]))
        caveats = _CAVEAT, *[_DRAFT_CAVEAT] * bool(self.draft)
        blocks.append("\n".join((*caveats, *self.cautions, *self.never_run)))
        try:
            _ = self.engine
        except ConfigError as error:  # a cache of 2**31 tokens
            blocks.append(f"One engine cannot take so much: {error}.")
        if self.compiled:
            blocks.append("\n".join(self.compiled.lines(self.usable_bytes, self._fullest_bytes)))
        return blocks

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Returns a Matplotlib figure of memory against context. With a `path`, it is also saved."""
        figure = new_figure()
        axes, parts = figure.subplots(), ("weights", "state", "working", "cache")
        sizes = [[getattr(memory, part) / 1e9 for memory in self.by_context.values()] for part in parts]
        axes.stackplot(list(self.by_context), sizes, labels=parts, alpha=0.8)
        axes.axhline(self.chip.memory / 1e9, color="black", linestyle="--", label="the chip's memory")
        if self.headroom:
            axes.axhline(self.usable_bytes / 1e9, color="grey", linestyle="--", label="without the headroom")
        axes.axvline(self.context, color="black", linestyle=":", label="this plan")
        xlabel = f"Context of each sequence, in a batch of {self.batch:,}"
        axes.set(xscale="log", xlabel=xlabel, ylabel="GB per chip")
        title = f"{self.family} on {self.meshes[0].chips:,} {self.chip.name}: {self.mesh or 'one device'}"
        axes.set_title(title, parse_math=False)
        figure.legend(loc="outside right upper")
        return save_figure(figure, path)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count > 1)}"


def _name(each: MeshPlan, phase: str) -> str:
    return f"{phase}: " * bool(phase) + (each.mesh or "one device")


def _sizes(each: MeshPlan, chip: Chip) -> tuple[str, ...]:
    sizes = map(format_bytes, (*dataclasses.astuple(each.memory), each.memory.total))
    return *sizes, f"{each.memory.total / chip.memory:,.0%}"


def _times(each: MeshPlan, phase: str) -> tuple[str, ...]:
    """Formats the times and rates. A mesh of one phase has none for the other."""
    prefill = f"{each.first_token_seconds:,.2f} s", f"{each.prefill_tokens_per_chip_second:,.0f}"
    decode = f"{1000 * each.token_seconds:,.2f} ms", f"{each.decode_tokens_per_chip_second:,.1f}"
    prefill, decode = ("", "") if phase == "decode" else prefill, ("", "") if phase == "prefill" else decode
    return prefill[0], decode[0], prefill[1], decode[1]
