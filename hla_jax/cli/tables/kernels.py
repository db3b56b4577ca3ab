"""The tables of `hla bench kernels` and `hla bench gqa`."""

import itertools
from typing import Any

from hla_jax.cli.terminal import console, figures_table
from hla_jax.display import Table


def show_kernels(name: str, report: dict[str, Any]) -> None:
    print(f"\n{name}: {report['backend']} on {report['device']['kind']}, in {report['dtype']}.")
    print(f"Memory bandwidth is {report['bytes_per_second'] / 1e9:,.0f} GB/s.")
    print(f"Errors are from the results of {report['baseline']}.")
    for (model, phase), rows in itertools.groupby(report["calls"], lambda row: (row["model"], row["phase"])):
        sizes = "{sequences:,} x {new:,} tokens, in contexts of {context:,}"
        print(f"\n{model}, {phase}: {sizes.format(**report['batches'][phase])}")
        _show_table(list(rows), report["backend"])


def _show_table(rows: list[dict[str, Any]], backend: str) -> None:
    table = figures_table("Operator", "ms", "GFLOP/s", "GB/s", "Bandwidth", "Ours to it", "Error", padding=0)
    for row in rows:
        if "failed" in row:
            table.add_row(row["operator"], "failed")
        for program, figures in row["programs"].items():
            table.add_row(row["operator"] if program == backend else f"  {program}", *_cells(figures))
    console().print(table)
    for row in rows:
        if "failed" in row:
            print(f"{row['operator']} failed on {backend}: {row['failed']}")
        for peer, reason in row["skipped"].items():
            print(f"Skipped {peer} for {row['operator']}: {reason}")


def _cells(figures: dict[str, Any]) -> list[str]:
    error = figures.get("error")
    return [
        f"{figures['seconds'] * 1e3:,.3f}",
        f"{figures['operations_per_second'] / 1e9:,.1f}",
        f"{figures['bytes_per_second'] / 1e9:,.1f}",
        f"{figures['share_of_bandwidth']:.0%}",
        f"{figures['ours_to_it']:.2f}x" if "ours_to_it" in figures else "",
        "" if "error" not in figures else "inf" if error is None else f"{error:.0e}",
    ]


def show_gqa(name: str, report: dict[str, Any]) -> None:
    rows = []
    for row in report["rows"]:
        ours, read = row["bytes_per_second"] / 1e9, row["read_bytes_per_second"] / 1e9
        rows.append((row["heads"], f"{row['context']:,}", f"{ours:.1f}", f"{read:.1f}", f"{ours / read:.0%}"))
    print(f"\n{Table((name, 'Context', 'GB/s', 'A plain read', 'Share'), rows).as_text()}")
