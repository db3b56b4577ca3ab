"""Reads a run of RULER's kinds of task."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from hla_jax.display import Block, Table, new_figure
from hla_jax.evaluation.estimates import Estimate, Scores, format_interval
from hla_jax.evaluation.reports.report import Report, Row, first_misses

_LINES, _COLUMNS, _UPRIGHT_LABELS = 4, 3, 5  # the most in a panel, in a figure, and on an axis
_FAMILIES = "niah_single", "niah_multikey", "niah", "lookup"


def _metric(task: str | None = None, length: int | None = None) -> str:
    return "/".join(str(part) for part in (task, length, "score") if part)


def _family(task: str) -> str:
    return next(filter(task.startswith, _FAMILIES), "")


def _with_total(values: list[Any]) -> list[Any]:
    """Adds None, which stands for all of them, if there are several."""
    return [*values, None] if len(values) > 1 else values


class RulerReport(Report):
    identity = "task", "length", "trial", "answer"
    shared_settings = "seed", "haystack"
    has_plot = True

    def estimates(self) -> dict[str, Estimate]:
        return dict(self._scores)

    def shown_metrics(self) -> list[str]:
        return [name for name in self.metrics if "/" not in name]

    def blocks(self) -> Iterator[Block]:
        tasks, lengths = _with_total(self.settings["tasks"]), _with_total(self.settings["lengths"])
        lines = [(task or "all", *(self._cell(task, length) for length in lengths)) for task in tasks]
        yield Table(("Score, % (95% interval)", *(f"{x:,}" if x else "all" for x in lengths)), lines)
        misses = [row for row in self.rows if row["score"] < 1]
        yield from first_misses(misses, ("task", "length", "trial", "answer", "output"))

    def figure(self) -> Any:
        tasks = self.settings["tasks"]
        panels = [tasks]
        if len(tasks) > _LINES:  # so many bands in one panel would hide each other
            panels = [list(own) for _, own in itertools.groupby(tasks, _family)]
        rows, columns = math.ceil(len(panels) / _COLUMNS), min(len(panels), _COLUMNS)
        figure = new_figure(3 + 3.5 * columns, 1 + 3 * rows)
        for place, own in enumerate(panels, 1):
            self._draw(figure.add_subplot(rows, columns, place), own)
        figure.supxlabel("Tokens")
        figure.supylabel("Score, with its 95% interval")
        return figure

    def _draw(self, axes: Any, tasks: list[str]) -> None:
        lengths = self.settings["lengths"]
        for task, marker in zip(tasks, itertools.cycle("os^x")):
            scores = [self._scores[_metric(task, length)] for length in lengths]
            lows, highs = zip(*(each.interval for each in scores), strict=True)
            (line,) = axes.plot(
                lengths, [x.value for x in scores], marker=marker, fillstyle="none", label=task
            )
            if len(lengths) > 1:
                axes.fill_between(lengths, lows, highs, color=line.get_color(), alpha=0.15, linewidth=0)
            else:
                axes.vlines(lengths, lows, highs, color=line.get_color(), alpha=0.3, linewidth=6)
        axes.set_xscale("log", base=2)
        rotation = 45 if len(lengths) > _UPRIGHT_LABELS else 0
        axes.set_xticks(lengths, [f"{length:,}" for length in lengths], rotation=rotation)
        axes.minorticks_off()
        axes.set_ylim(-0.03, 1.03)
        axes.legend()

    @functools.cached_property
    def _scores(self) -> dict[str, Scores]:
        """Has the score of all rows, of each task, of each length, and of each task at each length."""
        groups: dict[str, list[Row]] = collections.defaultdict(list)
        for columns in (), ("task",), ("length",), ("task", "length"):
            for row in self.rows:
                groups[_metric(**{name: row[name] for name in columns})].append(row)
        return {name: Scores(rows, [row["score"] for row in rows]) for name, rows in groups.items()}

    def _cell(self, task: str | None, length: int | None) -> str:
        scores = self._scores[_metric(task, length)]
        return f"{100 * scores.value:.1f} ({format_interval(scores.interval, lambda x: f'{100 * x:.0f}')})"
