"""Renders reports as text in a terminal and as tables in a notebook, and makes their plots."""

import functools
import html
import io
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from hla_jax.errors import ConfigError


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: int = 1  # the number of left-aligned columns; the others hold figures

    def as_text(self) -> str:
        rows = [[" ".join(cell.split()) for cell in row] for row in (self.headers, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        pads = [str.ljust if nth < self.words else str.rjust for nth in range(len(widths))]
        lines = (
            "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True))
            for row in rows
        )
        return "\n".join(line.rstrip() for line in lines)

    def as_html(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            sides = ("left" if nth < self.words else "right" for nth in range(len(cells)))
            return "".join(
                f'<{tag} style="text-align: {side}">{_escaped(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )

        lines = [line("th", self.headers), *(line("td", row) for row in self.rows)]
        return f"<table>{''.join(f'<tr>{each}</tr>' for each in lines)}</table>"


Block = str | Table


def _escaped(text: str) -> str:
    """Escapes HTML, and also dollar signs, which a notebook would typeset as maths."""
    return html.escape(text).replace("$", "<span>$</span>").replace("\n", "<br>")


def as_html(blocks: Iterable[Block]) -> str:
    return "".join(f"<p>{_escaped(each)}</p>" if isinstance(each, str) else each.as_html() for each in blocks)


class Displayable:
    """A report that renders its `_blocks` as text or HTML. A dataclass must set `repr=False`."""

    def _blocks(self) -> Iterable[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(each if isinstance(each, str) else each.as_text() for each in self._blocks())

    def _repr_html_(self) -> str:
        return as_html(self._blocks())


def new_figure(width: float = 7, height: float = 4) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("a plot needs matplotlib, which comes with the `viz` extra") from None
    figure: Any = Figure(figsize=(width, height), layout="constrained")
    figure._repr_png_ = functools.partial(_as_png, figure)  # without pyplot, a notebook would show only text
    return figure


def _as_png(figure: Any) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def save_figure(figure: Any, path: str | os.PathLike[str] | None) -> Any:
    if path is not None:
        try:
            figure.savefig(path)
        except (OSError, ValueError) as cause:
            raise ConfigError(f"cannot save the plot as {path}: {cause}") from None
    return figure


def format_ranges(numbers: Iterable[int]) -> str:
    """Formats numbers as ranges, such as "0-2, 4". The middle of a long list is left out."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    texts = ["-".join(map(str, run)) for run in runs]
    return ", ".join(texts if len(texts) <= 6 else [*texts[:3], "...", *texts[-2:]])
