"""`hla train`."""

import time
from pathlib import Path
from typing import Annotated

import typer

import hla_jax
from hla_jax.cli.terminal import AsJson, remark, show_json
from hla_jax.tools.demo.trainer import TrainingProgress


def train(
    destination: Annotated[Path, typer.Argument(help="The folder to write.")],
    seed: int = 0,
    fraction: Annotated[float, typer.Option(help="Of the usual steps in each stage.")] = 1.0,
    force: Annotated[bool, typer.Option("--force", help="Replace what is there.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train the demo model from generated data. If it is stopped, the same command goes on from there."""
    start, reports = time.perf_counter(), []

    def report(progress: TrainingProgress) -> None:
        reports.append(progress._asdict())
        right = ", ".join(f"{task} {share:.1%}" for task, share in progress.accuracy.items())
        remark(
            f"{progress.stage}: {progress.step:,} of {progress.steps:,}, loss {progress.loss:.4f}; {right}"
        )

    folder = hla_jax.train(destination, seed=seed, fraction=fraction, force=force, report=report)
    if as_json:
        show_json({"destination": str(folder), "seconds": time.perf_counter() - start, "reports": reports})
    else:
        print(f"Wrote {folder} after {(time.perf_counter() - start) / 60:.1f} minutes.")
