"""How two runs differ: as data, as tables and as files."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

from hla_jax.display import Block, Displayable, Table
from hla_jax.errors import ConfigError, brief
from hla_jax.evaluation import differences
from hla_jax.evaluation.estimates import Interval, format_interval, format_number
from hla_jax.evaluation.exports import strict_json, write_csv, write_json
from hla_jax.evaluation.journal import Row
from hla_jax.files import expanded, make_folder

FORMAT = 1
_SHOWN_ROWS, _SHOWN_METRICS, _SHOWN_CHARACTERS, _PATH_CHARACTERS = 10, 20, 50, 200


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Displayable):
    """One metric's values in the runs `a` and `b`, from `compare`."""

    metric: str
    a: float
    b: float
    difference: float
    """It is `b` minus `a`."""
    interval: Interval
    """The difference's 95% confidence interval."""
    p_value: float
    """Two-sided, for the hypothesis that the runs do not differ."""
    rows: int = 0
    """How many rows were paired. If a run has no rows for this metric, it is 0 and the test is unpaired."""
    flipped: list[Row] = dataclasses.field(default_factory=list)
    """The rows whose score changed, each with its scores `a` and `b`, and `output_a` and `output_b`."""
    others: dict[str, "Comparison"] = dataclasses.field(default_factory=dict)
    """The other metrics that both runs have. Their p-values are not corrected for their number."""
    changed_settings: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    changed_outputs: int | None = None
    """How many rows have another output, whatever their score. It is None if the rows have no output."""
    _variance: float | None = None
    _is_share: bool = False
    _is_binary: bool = False

    def rows_needed(self, difference: float, power: float = 0.8) -> int:
        """Returns how many such rows show a true `difference` at p < 0.05, with the chance `power`."""
        differences.require_detectable(difference, power, self._is_share)
        if self._is_binary:
            # A difference cannot be larger than the share of rows that flip.
            flipped = max(len(self.flipped) / self.rows, abs(difference))
            return differences.rows_needed(difference, flipped, power)
        if self._variance is None or not math.isfinite(self._variance):
            raise ConfigError(
                f"to tell the rows needed takes at least two paired rows of {self.metric}, not {self.rows}"
            )
        return differences.rows_needed_for_mean(difference, self._variance, power)

    def as_dict(self) -> dict[str, Any]:
        others = {name: _figures(other) for name, other in self.others.items()}
        rest = {name: getattr(self, name) for name in ("flipped", "changed_outputs", "changed_settings")}
        return strict_json(
            {"format": FORMAT, "metric": self.metric, **_figures(self), **rest, "others": others}
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes comparison.json, and the flipped rows as flipped.csv."""
        make_folder(path := expanded(folder))
        write_json(path / "comparison.json", self.as_dict())
        write_csv(path / "flipped.csv", self.flipped)

    def _blocks(self) -> Iterator[Block]:
        if self.changed_settings:
            changes = [
                (name, brief(a, _PATH_CHARACTERS), brief(b, _PATH_CHARACTERS))
                for name, (a, b) in self.changed_settings.items()
            ]
            yield Table(("Setting", "A", "B"), changes, words=3)
        headers = "Metric", "A", "B", "B - A", "95% interval", "p", "Paired rows"
        metrics = [self, *self.others.values()]
        yield Table(headers, [_line(each) for each in metrics[:_SHOWN_METRICS]])
        if hidden := metrics[_SHOWN_METRICS:]:
            yield f"{len(hidden):,} more metrics are in `others`, which --json prints."
        yield self._verdict()
        if self.changed_outputs is not None:
            yield f"The output differs in {self.changed_outputs:,} of {self.rows:,} rows."
        if self.flipped:
            losses = sum(row["b"] < row["a"] for row in self.flipped)
            gains = len(self.flipped) - losses
            shown = f" These are the first {_SHOWN_ROWS}:" * (len(self.flipped) > _SHOWN_ROWS)
            yield f"Of the rows that flipped, B lost {losses:,} and gained {gains:,}.{shown}"
            names = list(dict.fromkeys(name for row in self.flipped for name in row))
            cells = [[_cell(row.get(name)) for name in names] for row in self.flipped[:_SHOWN_ROWS]]
            yield Table(names, cells, words=len(names))

    def _verdict(self) -> str:
        if math.isnan(self.p_value):
            return f"A run's {self.metric} is not finite, so there is no test."
        if self.p_value < differences.SIGNIFICANCE:
            verdict = f"B's {self.metric} is {'higher' if self.difference > 0 else 'lower'} than A's."
        else:
            verdict = f"These rows do not show a difference in {self.metric}; any in the interval may exist."
            if self._is_binary:
                verdict += f" To show one of 0.01 would take about {self.rows_needed(0.01):,} rows"
                verdict += "." if self.flipped else ", and more if some flip each way."
        if not self.rows:
            verdict += " The test is not paired, since a run has no score for each row."
        return verdict


def _figures(each: Comparison) -> dict[str, Any]:
    return {name: getattr(each, name) for name in ("a", "b", "difference", "interval", "p_value", "rows")}


def _line(each: Comparison) -> list[str]:
    signed = functools.partial(format_number, sign="+")
    values = format_number(each.a), format_number(each.b), signed(each.difference)
    test = format_interval(each.interval, signed), f"{each.p_value:.2g}"
    return [each.metric, *values, *test, f"{each.rows:,}"]


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "" if value is None else brief(value, _SHOWN_CHARACTERS)
