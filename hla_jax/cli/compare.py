"""`hla eval compare`."""

from pathlib import Path
from typing import Annotated

import typer

from hla_jax import evaluation
from hla_jax.cli import options
from hla_jax.cli.terminal import AsJson, show_json, show_text

_comparison = options.panel("Comparison")
Against = Annotated[
    list[str] | None,
    _comparison(
        "Run again with other settings, such as dtype=bfloat16,top_k_blocks=16, and compare the two."
    ),
]
Metric = Annotated[
    str | None, _comparison("The metric to judge, and to list flipped rows for. By default the main one.")
]
Detect = Annotated[float | None, _comparison("Say how many rows would show this difference, such as 0.01.")]


def compare(
    a: Annotated[Path, typer.Argument(help="The baseline: an --output folder, or what --json printed.")],
    b: Annotated[Path, typer.Argument(help="The other run. Differences are B minus A.")],
    metric: Metric = None,
    detect: Detect = None,
    output: Annotated[Path | None, typer.Option(help="A folder for comparison.json and flipped.csv.")] = None,
    as_json: AsJson = False,
) -> None:
    """Pair two evaluations by row: the difference, its interval and p-value, and the rows that flipped."""
    show_comparison(evaluation.compare(a, b, metric), detect, output, as_json)


def show_comparison(
    comparison: evaluation.Comparison, detect: float | None, output: Path | None, as_json: bool
) -> None:
    """Shows and saves the comparison, also if `detect` is then refused."""
    needed = {}
    try:
        if detect is not None:
            needed["rows_needed"] = comparison.rows_needed(detect)
    finally:
        if as_json:
            show_json(comparison.as_dict() | needed)
        else:
            show_text(f"{comparison}\n")
            for rows in needed.values():
                chance = "at p < 0.05, four times in five"
                show_text(f"\n{rows:,} rows would show a difference of {detect:g} {chance}.\n")
        if output:
            comparison.save(output)
