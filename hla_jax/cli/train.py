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
    fraction: Annotated[float, typer.Option(help="The fraction of each stage's steps to run.")] = 1.0,
    force: Annotated[bool, typer.Option("--force", help="Replace what is there.")] = False,
    draft: Annotated[bool, typer.Option("--draft", help="Train a draft for the bundled demo model.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train the demo model, or its draft, from generated data. If interrupted, the same command resumes."""
    start, reports = time.perf_counter(), []

    def report(progress: TrainingProgress) -> None:
        reports.append(progress._asdict())
        accuracy = ", ".join(f"{task} {share:.1%}" for task, share in progress.accuracy.items())
        steps = f"{progress.step:,} of {progress.steps:,}"
        remark(f"{progress.stage}: {steps}, loss {progress.loss:.4f}; {accuracy}")

    folder = hla_jax.train(destination, seed=seed, fraction=fraction, force=force, draft=draft, report=report)
    if as_json:
        show_json({"destination": str(folder), "seconds": time.perf_counter() - start, "reports": reports})
    else:
        print(f"Wrote {folder} after {(time.perf_counter() - start) / 60:.1f} minutes.")
