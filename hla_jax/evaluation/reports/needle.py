"""Reads a needle grid."""

import collections
from collections.abc import Iterator
from typing import Any

from hla_jax.display import Block, Table, new_figure
from hla_jax.evaluation.estimates import Estimate, Scores
from hla_jax.evaluation.reports.report import Report


class NeedleReport(Report):
    identity = "length", "depth", "trial", "answer"
    shared_settings = "seed", "haystack"
    has_plot = True

    def estimates(self) -> dict[str, Estimate]:
        return {"accuracy": Scores(self.rows, [row["correct"] for row in self.rows])}

    def blocks(self) -> Iterator[Block]:
        lengths, depths, shares = self._grid()
        lines = [(at, *(f"{x:.0%}" for x in line)) for at, line in zip(depths, shares, strict=True)]
        yield Table(("Depth by tokens", *lengths), lines)
        yield from super().blocks()

    def figure(self) -> Any:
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
        return figure

    def _grid(self) -> tuple[list[str], list[str], list[list[float]]]:
        """Returns the lengths' labels, the depths' labels, and the share of keys found in each cell."""
        lengths, depths, trials = (self.settings[key] for key in ("lengths", "depths", "trials"))
        found = collections.Counter((row["depth"], row["length"]) for row in self.rows if row["correct"])
        shares = [[found[depth, length] / trials for length in lengths] for depth in depths]
        return [f"{length:,}" for length in lengths], [f"{depth:.0%}" for depth in depths], shares
