"""A finished evaluation, and its files."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

from hla_jax.display import Block, Displayable, Table, save_figure
from hla_jax.evaluation.estimates import Interval, format_interval, format_number
from hla_jax.evaluation.exports import json_interval, write_csv, write_json
from hla_jax.evaluation.journal import FORMAT, Journal, Row
from hla_jax.evaluation.reports import REPORTS
from hla_jax.evaluation.reports.report import Report

SUMMARY = "summary.json"


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation(Displayable):
    metrics: dict[str, float]
    rows: list[Row]
    """A row for each question or window; or for each of a task's metrics, or each setting of sparsity."""
    settings: dict[str, Any]
    versions: dict[str, str]
    resumed: int
    """How many results came from an earlier run."""
    details: list[Row] = dataclasses.field(default_factory=list)
    """A row for each question, where `rows` sum them up."""

    @property
    def intervals(self) -> dict[str, Interval]:
        """Each metric's 95% confidence interval. That of a count, such as `rows`, has no width."""
        return {name: self._estimated.get(name, (value, value)) for name, value in self.metrics.items()}

    def as_dict(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        intervals = {name: json_interval(interval) for name, interval in self.intervals.items()}
        return {"format": FORMAT, "metrics": self.metrics, "intervals": intervals} | fields

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Returns a Matplotlib figure: a needle grid's heat map, or RULER's scores by length.

        With a `path`, it is also saved.
        """
        return save_figure(report_of(self).figure(), path)

    @functools.cached_property
    def _estimated(self) -> dict[str, Interval]:
        return {name: estimate.interval for name, estimate in report_of(self).estimates().items()}

    def _blocks(self) -> Iterator[Block]:
        report = report_of(self)
        yield "{kind}: {family} on {backend} in {dtype}.".format_map(self.settings)
        intervals = {name: format_interval(interval) for name, interval in self._estimated.items()}
        names = report.shown_metrics()
        figures = [(name, format_number(self.metrics[name]), intervals.get(name, "")) for name in names]
        yield Table(("Metric", "Value", "95% interval"), figures)
        yield from report.blocks()
        if self.resumed:
            yield f"{self.resumed:,} results came from an earlier run."


def report_of(evaluation: Evaluation) -> Report:
    kind = REPORTS.get(evaluation.settings.get("kind", ""), Report)
    return kind(evaluation.metrics, evaluation.rows, evaluation.settings, evaluation.details)


def finished(
    journal: Journal, metrics: dict[str, float], rows: list[Row], details: Sequence[Row] = ()
) -> Evaluation:
    """Returns the evaluation, and writes its last files if the journal has a folder."""
    evaluation = Evaluation(metrics, rows, journal.settings, journal.versions, journal.resumed, list(details))
    if journal.folder:
        write_csv(journal.folder / "results.csv", rows)
        if details:
            write_csv(journal.folder / "details.csv", details)
        else:  # an earlier run in this folder may have had more samples
            (journal.folder / "details.csv").unlink(missing_ok=True)
        write_json(journal.folder / SUMMARY, evaluation.as_dict())
    return evaluation
