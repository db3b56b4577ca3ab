"""Reads a run of RULER's kinds of task."""

import collections
import functools
from collections.abc import Iterator
from typing import Any

from hla_jax.display import Block, Table, new_figure
from hla_jax.errors import brief
from hla_jax.evaluation.estimates import Estimate, Scores, format_interval
from hla_jax.evaluation.reports.report import SHOWN_CHARACTERS, Report, Row

_MARKERS, _SHOWN_MISSES = "osD^v<>", 5


def _metric(task: str | None = None, length: int | None = None) -> str:
    return "/".join(str(part) for part in (task, length, "score") if part)


class RulerReport(Report):
    identity = "task", "length", "trial", "answer"
    shared_settings = "seed", "haystack"
    has_plot = True

    def estimates(self) -> dict[str, Estimate]:
        return dict(self._scores)

    def shown_metrics(self) -> list[str]:
        return [name for name in self.metrics if "/" not in name]

    def blocks(self) -> Iterator[Block]:
        tasks, lengths = ([*each, None] if each[1:] else each for each in self._axes())
        lines = [(task or "all", *(self._cell(task, length) for length in lengths)) for task in tasks]
        yield Table(("Score, % (95% interval)", *(f"{x:,}" if x else "all" for x in lengths)), lines)
        if misses := [row for row in self.rows if row["score"] < 1][:_SHOWN_MISSES]:
            names = "task", "length", "trial", "answer", "output"
            yield "The first misses:"
            cells = [[brief(row[name], SHOWN_CHARACTERS) for name in names] for row in misses]
            yield Table(names, cells, words=len(names))

    def figure(self) -> Any:
        tasks, lengths = self._axes()
        axes = (figure := new_figure(8, 4.5)).subplots()
        for nth, task in enumerate(tasks):
            scores = [self._scores[_metric(task, length)] for length in lengths]
            values, (lows, highs) = [x.value for x in scores], zip(*(x.interval for x in scores), strict=True)
            (line,) = axes.plot(lengths, values, marker=_MARKERS[nth % len(_MARKERS)], label=task)
            if lengths[1:]:
                axes.fill_between(lengths, lows, highs, color=line.get_color(), alpha=0.12, linewidth=0)
            else:
                axes.vlines(lengths, lows, highs, color=line.get_color(), alpha=0.3, linewidth=6)
        axes.set_xscale("log", base=2)
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
        axes.minorticks_off()
        axes.set(xlabel="Tokens", ylabel="Score, with its 95% interval", ylim=(-0.03, 1.03))
        figure.legend(loc="outside right upper")
        return figure

    @functools.cached_property
    def _scores(self) -> dict[str, Scores]:
        """Has the score of all rows, of each task, of each length, and of each task at each length."""
        groups: dict[str, list[Row]] = collections.defaultdict(list)
        for columns in (), ("task",), ("length",), ("task", "length"):
            for row in self.rows:
                groups[_metric(**{name: row[name] for name in columns})].append(row)
        return {name: Scores(rows, [row["score"] for row in rows]) for name, rows in groups.items()}

    def _axes(self) -> tuple[list[Any], list[Any]]:
        return self.settings["tasks"], self.settings["lengths"]

    def _cell(self, task: str | None, length: int | None) -> str:
        scores = self._scores[_metric(task, length)]
        return f"{100 * scores.value:.1f} ({format_interval(scores.interval, lambda x: f'{100 * x:.0f}')})"
