"""A finished evaluation: as data, as tables, as files, and for needles as a heat map."""

import csv
import dataclasses
import io
import json
import os
from collections.abc import Iterator
from typing import Any

from hla_jax.display import Block, Displayable, Table, new_figure, save_figure
from hla_jax.errors import ConfigError, brief
from hla_jax.evaluation.journal import FORMAT, Journal, Row
from hla_jax.files import replacing

_SHOWN_MISSES, _SHOWN_CHARACTERS = 5, 60


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation(Displayable):
    metrics: dict[str, float]
    rows: list[Row]
    """A row for each example, window or task."""
    settings: dict[str, Any]
    versions: dict[str, str]
    resumed: int
    """How many results came from an earlier run."""

    def as_dict(self) -> dict[str, Any]:
        return {"format": FORMAT, **vars(self)}

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Returns a Matplotlib figure of a needle grid's heat map. With a `path`, it is also saved."""
        if self.settings["kind"] != "needle":
            raise ConfigError("only a needle grid has a plot")
        lengths, depths, shares = self._grid()
        axes = (figure := new_figure()).subplots()
        figure.colorbar(axes.imshow(shares, vmin=0, vmax=1, cmap="RdYlBu", aspect="auto"), label="Keys found")
        for row, line in enumerate(shares):
            for column, share in enumerate(line):
                color = "black" if 0.2 < share < 0.8 else "white"
                axes.text(column, row, f"{share:.0%}", ha="center", color=color)
        axes.set_xticks(range(len(lengths)), lengths)
        axes.set_yticks(range(len(depths)), depths)
        axes.set(xlabel="Tokens", ylabel="Depth of the key")
        return save_figure(figure, path)

    def _grid(self) -> tuple[list[str], list[str], list[list[float]]]:
        lengths, depths, trials = (self.settings[key] for key in ("lengths", "depths", "trials"))
        found = [(row["depth"], row["length"]) for row in self.rows if row["correct"]]
        shares = [[found.count((depth, length)) / trials for length in lengths] for depth in depths]
        return [f"{length:,}" for length in lengths], [f"{depth:.0%}" for depth in depths], shares

    def _blocks(self) -> Iterator[Block]:
        yield "{kind}: {family} on {backend} in {dtype}.".format_map(self.settings)
        figures = [(key, f"{x:,}" if isinstance(x, int) else f"{x:,.4f}") for key, x in self.metrics.items()]
        yield Table(("Metric", "Value"), figures)
        if self.settings["kind"] == "needle":
            lengths, depths, shares = self._grid()
            lines = [(at, *(f"{x:.0%}" for x in line)) for at, line in zip(depths, shares, strict=True)]
            yield Table(("Depth by tokens", *lengths), lines)
        if self.settings["kind"] == "sparsity":
            forms = "{setting}", "{recall:.1%}", "{accuracy:.0%}", "{prefill:,.0f}", "{decode:,.0f}"
            lines = [tuple(form.format_map(row) for form in forms) for row in self.rows]
            yield Table(("Setting", "Recall", "Keys found", "Prefill, tokens/s", "Decode, tokens/s"), lines)
        if misses := [row for row in self.rows if row.get("correct") is False][:_SHOWN_MISSES]:
            names = [name for name in misses[0] if name != "correct"]
            yield "The first misses:"
            cells = [[brief(row[name], _SHOWN_CHARACTERS) for name in names] for row in misses]
            yield Table(names, cells, words=len(names))
        if self.resumed:
            yield f"{self.resumed:,} results came from an earlier run."


def finished(journal: Journal, metrics: dict[str, float], rows: list[Row]) -> Evaluation:
    evaluation = Evaluation(metrics, rows, journal.settings, journal.versions, journal.resumed)
    if journal.folder:
        with replacing(journal.folder / "results.csv") as file:
            text = io.StringIO(newline="")
            writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
            writer.writeheader()
            writer.writerows({name: _as_text(value) for name, value in row.items()} for row in rows)
            file.write(text.getvalue().encode("utf-8-sig", "replace"))  # Excel garbles UTF-8 without a BOM
        with replacing(journal.folder / "summary.json") as file:
            file.write(json.dumps(evaluation.as_dict(), indent=2).encode())
    return evaluation


def _as_text(value: Any) -> Any:
    """Escapes a cell that starts like a formula, which a spreadsheet would run."""
    value = json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
    if isinstance(value, str) and (
        value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r"))
    ):
        return f"'{value}"
    return value
