"""Tables for the benchmarks of fine-tuning."""

from typing import Any

from hla_jax.display import Table
from hla_jax.memory import format_bytes


def show_lora(name: str, report: dict[str, Any]) -> None:
    rows = [
        (
            contender,
            *(f"{row[key]:.2f}" for key in ("first_seconds", "seconds", "cpu_seconds")),
            f"{report['tokens'] / row['seconds']:,.0f}",
            format_bytes(row["peak_bytes"]),
            f"{row['losses'][0]:.4f}",
        )
        for contender, row in report["contenders"].items()
    ]
    headers = (
        f"{name}, {report['tokens']:,} tokens",
        "First, s",
        "Step, s",
        "CPU, s",
        "Tokens/s",
        "Peak",
        "Loss",
    )
    print(f"\n{Table(headers, rows).as_text()}")
    print("The peak is the whole process's. The loss is the first step's, so all should agree.")


def show_backward(name: str, report: dict[str, Any]) -> None:
    rows = [
        (
            f"{row['tokens']:,} tokens",
            f"{row['seconds']:.2f}",
            *map(format_bytes, (row["peak_bytes"], row["step_bytes"], row["step_bytes"] // row["tokens"])),
        )
        for row in report["steps"]
    ]
    print(f"\n{Table((name, 'Step, s', 'Peak', 'Of the step', 'For a token'), rows).as_text()}")
