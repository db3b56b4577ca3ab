"""Checks a load test against its objectives, and shows the result."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hla_jax.display import Block, Displayable, Table, new_figure, save_figure
from hla_jax.errors import require_above
from hla_jax.tools.stress.cases import KINDS
from hla_jax.tools.stress.load import Record

PERCENTILES = (50, 90, 99)
MEMORY_GROWTH = 0.05
_MEMORY = "process_resident_memory_bytes"
_NOT_ERRORS = ("right", "wrong", "invalid", "left", "429")
_EVENTS = ("steps", "sliced_steps", "prefix_hits", "evicted_pages", "preemptions")
_DRAFT_EVENTS = {
    "drafted_tokens": "spec_decode_num_draft_tokens",
    "accepted_tokens": "spec_decode_num_accepted_tokens",
}


@dataclass(frozen=True)
class Objectives:
    first_token_seconds: float
    token_seconds: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            require_above(f"--{name.replace('_', '-')}", value, 0)


class Check(NamedTuple):
    objective: str
    measured: float | None  # None if nothing was measured, which counts as a miss
    at_most: float

    @property
    def met(self) -> bool:
        return self.measured is not None and self.measured <= self.at_most


@dataclass(frozen=True, repr=False)
class Verdict(Displayable):
    record: Record
    checks: Sequence[Check]

    @property
    def passed(self) -> bool:
        return all(check.met for check in self.checks)

    def as_dict(self) -> dict[str, Any]:
        record = self.record
        return {
            "passed": self.passed,
            "load": dataclasses.asdict(record.load),
            "checks": [check._asdict() | {"met": check.met} for check in self.checks],
            "cases": dict(record.outcomes),
            "stalls": {name: record.stalls[name] for name in ("dropped", "kept")},
            "percentiles": {kind: _percentiles(record, kind) for kind in ("all", *KINDS)},
            "engine": _events(record),
        }

    def plot(self, path: str | os.PathLike[str]) -> None:
        figure, timings = new_figure(8, 7), self.record.timings
        first, later, memory = figure.subplots(3, sharex=True)
        for kind in KINDS:
            own = [each for each in timings if each.kind == kind]
            times = [each.at for each in own]
            first.semilogy(times, [each.first_token for each in own], ".", markersize=2, label=kind)
            later.semilogy(times, [max(each.later_tokens, default=np.nan) for each in own], ".", markersize=2)
        memory.plot(*zip(*((at, each[_MEMORY] / 1e9) for at, each in self.record.samples), strict=True))
        first.set_ylabel("First token, s")
        later.set_ylabel("Slowest later token, s")
        memory.set(xlabel="Seconds", ylabel="Server's memory, GB", ylim=(0, 1.2 * memory.get_ylim()[1]))
        figure.legend(loc="outside upper center", ncols=len(KINDS), markerscale=5, frameon=False)
        save_figure(figure, path)

    def _blocks(self) -> Iterator[Block]:
        summary = self.as_dict()
        headers = [f"{name}, p{rank}" for name in ("First", "Next") for rank in PERCENTILES]
        rows = [
            (kind, f"{own['answers']:,}", *(_format(x, 1000) for x in (*own["first_token"], *own["token"])))
            for kind, own in summary["percentiles"].items()
            if own["answers"]
        ]
        yield Table(("Milliseconds", "Answers", *headers), rows)
        for key in ("cases", "stalls", "engine"):
            counts = (f"{name.replace('_', ' ')} {count:,}" for name, count in summary[key].items())
            yield f"{key.capitalize()}: {', '.join(counts)}"
        checks = [
            (check.objective, _format(check.measured), f"{check.at_most:g}", "met" if check.met else "MISSED")
            for check in self.checks
        ]
        yield Table(("Objective", "Measured", "At most", ""), checks)


def judge(record: Record, objectives: Objectives) -> Verdict:
    outcomes, times, last = record.outcomes, _percentiles(record, "all"), record.samples[-1][1]
    failures = sum(count for name, count in outcomes.items() if name not in _NOT_ERRORS)
    checks = [
        Check("Errors, other than 429", failures, 0),
        Check("Answers unlike their solo run", outcomes["wrong"] if record.timings else None, 0),
        Check("Replies that break their schema", outcomes["invalid"], 0),
        Check("Stalled connections kept open", record.stalls["kept"], 0),
        Check("First token, p99, s", times["first_token"][-1], objectives.first_token_seconds),
        Check("Next token, p99, s", times["token"][-1], objectives.token_seconds),
        Check("Pages held afterwards", last["hla_held_pages"], 0),
        Check("Compilations since readiness", last["hla_compilations"], 0),
    ]
    if last[_MEMORY]:  # only Linux reports it
        checks.append(Check("Memory's growth, second to last quarter", _memory_growth(record), MEMORY_GROWTH))
    return Verdict(record, checks)


def _percentiles(record: Record, kind: str) -> dict[str, Any]:
    def of(values: Iterable[float]) -> list[float | None]:
        known = np.fromiter(values, float)
        return np.percentile(known, PERCENTILES).tolist() if len(known) else [None] * len(PERCENTILES)

    own = [each for each in record.timings if kind in ("all", each.kind)]
    later = of(seconds for each in own for seconds in each.later_tokens)
    return {"answers": len(own), "first_token": of(each.first_token for each in own), "token": later}


def _memory_growth(record: Record) -> float | None:
    second, last = (
        [each[_MEMORY] for at, each in record.samples if int(4 * at / record.load.seconds) == quarter]
        for quarter in (1, 3)
    )
    return float(np.mean(last) / np.mean(second) - 1) if second and last else None


def _events(record: Record) -> dict[str, int]:
    """Counts the engine's events during the test. Those of a draft are left out if nothing was drafted."""
    drafts = record.samples[-1][1].get(f"hla_{_DRAFT_EVENTS['drafted_tokens']}_total")
    metrics = {name: name for name in _EVENTS} | (_DRAFT_EVENTS if drafts else {})
    return {name: round(_growth(record, f"hla_{metric}_total")) for name, metric in metrics.items()}


def _growth(record: Record, name: str) -> float:
    return record.samples[-1][1][name] - record.samples[0][1][name]


def _format(value: float | None, scale: float = 1) -> str:
    if value is None:
        return "none"
    return f"{value * scale:,.0f}" if abs(value * scale) >= 100 else f"{value * scale:.3g}"
