"""Plots a benchmark report."""

from typing import Any

from hla_jax.display import new_figure
from hla_jax.tools.bench.speed import LLAMA_CPP, OURS, PHASES, SHAPES

PLOTTED = (*SHAPES, "context")
_COLOURS = {OURS: "tab:blue", LLAMA_CPP: "tab:orange"}
_BY_LENGTH = {
    "first_token_seconds": "Seconds to the first token",
    "token_seconds": "Seconds for each token after it",
    "peak_bytes": "Peak memory in bytes",
}


def plot_report(report: dict[str, Any]) -> Any:
    """Draws a row for each `PLOTTED` benchmark in the report."""
    heights = {
        name: 3.5 if name == "context" else 0.55 + 0.25 * len(report[name]["contenders"])
        for name in PLOTTED
        if name in report
    }
    figure = new_figure(10, sum(heights.values()))
    grid = figure.add_gridspec(len(heights), 1, height_ratios=list(heights.values()))
    for row, name in enumerate(heights):
        draw = _draw_context if name == "context" else _draw_speed
        draw(name, report[name], figure.add_subfigure(grid[row]))
    return figure


def _draw_speed(name: str, report: dict[str, Any], figure: Any) -> None:
    results = report["contenders"]
    colours = [_COLOURS.get(contender, "tab:gray") for contender in results]
    for axes, phase in zip(figure.subplots(1, len(PHASES), sharey=True), PHASES, strict=True):
        speeds = [result[phase] for result in results.values()]
        bars = axes.barh([each.rjust(26) for each in results], speeds, color=colours)
        axes.bar_label(bars, fmt="{:,.1f}", padding=3)
        axes.set(xlim=(0, 1.15 * max(speeds)), xticks=[], frame_on=False)
        axes.set_title(f"{name}: {phase}, tokens per second", loc="left", fontsize="medium")
        axes.tick_params(length=0, labelfontfamily="monospace", labelsize="small")
    axes.invert_yaxis()


def _draw_context(name: str, report: dict[str, Any], figure: Any) -> None:
    for axes, (key, title) in zip(figure.subplots(1, len(_BY_LENGTH)), _BY_LENGTH.items(), strict=True):
        for selection, rows in report["selections"].items():
            points = {row["tokens"]: row[key] for row in rows}
            axes.plot(list(points), list(points.values()), marker="o", label=selection)
            if knee := report["knees"][selection].get(key):
                arrow = {"textcoords": "offset points", "arrowprops": {"arrowstyle": "->"}}
                axes.annotate("knee", (knee, points[knee]), (-40, 20), **arrow)
        axes.set(xscale="log", yscale="linear" if key == "peak_bytes" else "log", title=title)
        axes.set_xticks(list(points), [f"{tokens // 1024:,}K" for tokens in points])
        axes.set_xticks([], minor=True)
        axes.set_xlabel(f"Tokens of {name}")
    axes.set_ylim(bottom=0)
    axes.legend()
