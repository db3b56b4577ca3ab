"""The record of a run, and the display of its progress."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Iterable, Iterator

from rich import progress as bars
from rich.console import Console

from hla_jax.display import Block, Displayable

_SECONDS_BETWEEN_LINES = 10


@dataclasses.dataclass(repr=False)
class Run(Displayable):
    """What `finetune` has done. Each list has an entry for every step, with those before a resumption."""

    losses: list[float] = dataclasses.field(default_factory=list)
    """The mean cross-entropy of the step's tokens to learn, before its update."""
    indexer_losses: list[float] = dataclasses.field(default_factory=list)
    """Empty unless an indexer is trained."""
    gradient_norms: list[float] = dataclasses.field(default_factory=list)
    """Before clipping."""
    tokens: list[int] = dataclasses.field(default_factory=list)
    """The step's tokens, without padding."""
    seconds: list[float] = dataclasses.field(default_factory=list)
    """The first step of each call also compiles."""
    resumed_steps: int = 0
    """The steps that came from a checkpoint."""

    def _blocks(self) -> Iterable[Block]:
        losses = f", loss {self.losses[0]:.4g} to {self.losses[-1]:.4g}" if self.losses else ""
        work = f"{len(self.losses):,} steps, {sum(self.tokens):,} tokens, {sum(self.seconds):,.1f} s"
        return [f"Run({work}{losses})"]


@contextlib.contextmanager
def showing_progress(run: Run, steps: int, shown: bool) -> Iterator[Callable[[], None]]:
    """Gives a function to call after each step. A terminal gets a bar, and a log or a notebook gets lines."""
    console, last_line = Console(stderr=True), -float("inf")
    has_bar = shown and console.is_terminal and not console.is_jupyter
    columns = bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn(), "{task.description}"

    def show() -> None:
        nonlocal last_line
        done, speed = len(run.losses), run.tokens[-1] / run.seconds[-1]
        figures = f"loss {run.losses[-1]:.4f}, {speed:,.0f} tokens/s"
        bar.update(task, completed=done, description=figures)
        if shown and not has_bar and (done == steps or time.monotonic() > last_line + _SECONDS_BETWEEN_LINES):
            print(f"Step {done:,} of {steps:,}: {figures}", file=sys.stderr, flush=True)
            last_line = time.monotonic()

    with bars.Progress("Fine-tuning", *columns, console=console, disable=not has_bar) as bar:
        task = bar.add_task("compiling", total=steps, completed=len(run.losses))
        yield show
