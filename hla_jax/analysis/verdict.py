"""The result of `verify`: as data, as a table, and as a picture."""

import dataclasses
import itertools
import math
import os
from collections.abc import Iterator
from typing import Any

from hla_jax.display import Block, Displayable, Table, new_figure, save_figure

STAGES = OPERATORS, LAYERS, END_TO_END = "operators", "layers", "end-to-end"


@dataclasses.dataclass(frozen=True)
class Check:
    stage: str
    part: str
    error: float
    tolerance: float
    layer: int | None = None
    note: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def place(self) -> str:
        return self.part if self.layer is None else f"layer {self.layer}, {self.part}"

    @property
    def share(self) -> float:
        """The error as a multiple of the tolerance."""
        if self.tolerance:
            return self.error / self.tolerance
        return math.inf if self.error else 0


@dataclasses.dataclass(frozen=True, repr=False)
class Verification(Displayable):
    model: str
    reference: str
    tokens: int
    checks: list[Check]
    skipped: dict[str, str]
    """Stages and parts that were not checked, each with the reason."""
    versions: dict[str, str]

    @property
    def passed(self) -> bool:
        return bool(self.checks) and not self.faults

    @property
    def faults(self) -> list[Check]:
        """The failed checks, in the order in which the model computes."""
        return [check for check in self.checks if not check.passed]

    @property
    def stages(self) -> dict[str, str]:
        """Each stage's result: passed, failed or skipped."""
        ran = {stage: [check.passed for check in self.checks if check.stage == stage] for stage in STAGES}
        return {
            stage: "skipped" if not own else "passed" if all(own) else "failed" for stage, own in ran.items()
        }

    def as_dict(self) -> dict[str, Any]:
        def plain(check: Check) -> dict[str, Any]:
            error = check.error if math.isfinite(check.error) else None  # JSON has no infinity
            return vars(check) | {"error": error, "passed": check.passed}

        lists = {name: list(map(plain, getattr(self, name))) for name in ("faults", "checks")}
        return {"format": 1, "passed": self.passed, "stages": self.stages} | vars(self) | lists

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Returns a Matplotlib figure of each part's error by layer. With a `path`, it is also saved."""
        axes, by_layer = (figure := new_figure(8)).subplots(), [c for c in self.checks if c.layer is not None]
        for part in dict.fromkeys(check.part for check in by_layer):
            own = [check for check in by_layer if check.part == part]
            errors = [min(max(check.share, 1e-5), 1e5) for check in own]
            axes.plot([check.layer for check in own], errors, "o", label=part, alpha=0.8)
        axes.axhline(1, color="black", linestyle="--", label="tolerance")
        axes.set(yscale="log", ylim=(5e-6, 2e5))
        axes.set(xlabel="Layer", ylabel="Error, as a multiple of the tolerance")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.set_title(self._verdict(), parse_math=False, wrap=True)
        figure.legend(loc="outside right center")
        return save_figure(figure, path)

    def _verdict(self) -> str:
        if self.faults:
            return f"Failed. The first fault is in {self.faults[0].place}."
        return "Passed." if self.passed else "Nothing was checked."

    def _blocks(self) -> Iterator[Block]:
        yield f"{self.model}, against {self.reference}, on {self.tokens:,} tokens."
        yield Table(("Stage", "Part", "Result", "Note", "Error", "Tolerance"), list(self._rows()), words=4)
        if self.skipped:
            yield "\n".join(f"Not checked: {what}, since {why}." for what, why in self.skipped.items())
        results = ", ".join(f"{stage}: {result}" for stage, result in self.stages.items())
        yield f"{results}\n{self._verdict()}"

    def _rows(self) -> Iterator[tuple[str, ...]]:
        """Yields a row for every failed check, and for each part's worst passed check."""
        for stage, checks in itertools.groupby(self.checks, lambda check: check.stage):
            passes: dict[str, list[Check]] = {}
            for check in checks:
                if check.passed:
                    passes.setdefault("all" if stage == OPERATORS else check.part, []).append(check)
                else:
                    figures = f"{check.error:.1e}", f"{check.tolerance:.0e}"
                    yield stage, check.place, "FAIL", check.note, *figures
            for part, own in passes.items():
                worst = max(own, key=lambda check: check.share)
                note = "; ".join(filter(None, [f"worst of {len(own)}" * (len(own) > 1), worst.note]))
                yield stage, part, "pass", note, f"{worst.error:.1e}", f"{worst.tolerance:.0e}"
