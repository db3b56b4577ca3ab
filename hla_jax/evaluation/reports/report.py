"""What every kind of evaluation says about its finished runs."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from hla_jax.display import Block, Table
from hla_jax.errors import ConfigError, brief
from hla_jax.evaluation.estimates import Estimate

Row = dict[str, Any]
_SHOWN_MISSES, SHOWN_CHARACTERS = 5, 60


def first_misses(misses: Sequence[Row], columns: Sequence[str]) -> Iterator[Block]:
    """Yields a table of the first few wrong rows, with those of `columns` that they have."""
    if shown := misses[:_SHOWN_MISSES]:
        names = [name for name in columns if any(name in row for row in shown)]
        yield "The first misses:"
        cells = [[brief(row.get(name, ""), SHOWN_CHARACTERS) for name in names] for row in shown]
        yield Table(names, cells, words=len(names))


@dataclasses.dataclass(frozen=True)
class Report:
    """Reads a finished run. It may come from an earlier release's folder, and lack newer columns."""

    metrics: dict[str, float]
    rows: list[Row]
    settings: dict[str, Any]
    details: list[Row]

    identity: ClassVar[tuple[str, ...]] = ()
    """The columns that tell which question a row is. Two runs are paired by those that both have."""
    shared_settings: ClassVar[tuple[str, ...]] = ()
    """The settings that make the rows, and so must be equal in two runs that are paired."""
    has_plot: ClassVar[bool] = False

    def estimates(self) -> dict[str, Estimate]:
        """Returns the scores behind each metric, with the main one first. Counts are left out."""
        return {}

    def blocks(self) -> Iterator[Block]:
        """Yields what is shown below the table of metrics."""
        if misses := [row for row in self.rows if row.get("correct") is False]:
            yield from first_misses(misses, [name for name in misses[0] if name != "correct"])

    def shown_metrics(self) -> list[str]:
        """Returns the metrics for the first table. Those that `blocks` shows may be left out."""
        return list(self.metrics)

    def figure(self) -> Any:
        """Returns a Matplotlib figure."""
        raise ConfigError("only a needle grid and RULER's tasks have a plot")
