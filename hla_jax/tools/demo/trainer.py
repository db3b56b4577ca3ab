"""Runs the training stages, with Orbax checkpoints so that a killed run can resume."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from hla_jax.checkpoint import disk
from hla_jax.checkpoint.description import describe_model
from hla_jax.checkpoint.destination import Destination
from hla_jax.checkpoint.prompt_files import prompt_reader
from hla_jax.checkpoint.source import BUNDLED
from hla_jax.checkpoint.synthetic import write_byte_vocabulary
from hla_jax.errors import CheckpointError, ConfigError, NonFiniteError, brief, is_number, require_integer
from hla_jax.families import read_release
from hla_jax.tools.demo import recipe
from hla_jax.tools.demo.recipe import Stage
from hla_jax.training.checkpoints import checkpoint_manager

FORMAT = 1
_STATE, _SAVED_EVERY, _DISK_BYTES = "training-state", 250, 16 << 20


class TrainingProgress(NamedTuple):
    stage: str
    step: int
    steps: int
    loss: float
    accuracy: dict[str, float]
    """The share of answer tokens that were right, by task. It and `loss` are means since the last report."""


def train(
    destination: str | os.PathLike[str],
    *,
    seed: int = 0,
    fraction: float = 1.0,
    force: bool = False,
    report: Callable[[TrainingProgress], object] | None = None,
) -> Path:
    """Trains the demo model from generated data, and writes it in the released layout.

    If it is stopped, the same call resumes from the last report.
    fraction: the share of each stage's usual steps to run.
    force: whether to replace a destination that exists, or an unfinished run with other settings.
    """
    require_integer("seed", seed, 0)
    if not is_number(fraction) or not 0 < fraction <= 100:
        raise ConfigError(f"fraction must be above 0 and at most 100, not {brief(fraction)}")
    stages = [stage._replace(steps=max(1, round(stage.steps * fraction))) for stage in recipe.STAGES]
    stamp = json.dumps({"format": FORMAT, "seed": int(seed), "stages": stages}).encode()
    with Destination(destination, BUNDLED, force) as target:
        if not force and target.has_other_draft(stamp):
            raise CheckpointError(
                f"{target.path} has an unfinished run with other settings; --force starts anew"
            )
        target.begin(_DISK_BYTES, stamp)
        with target.writing():
            for progress in _run(target.draft, stages, int(seed)):
                if report:
                    report(progress)
        target.publish()
        disk.remove(target.path / _STATE)
    return target.path


def _run(folder: Path, stages: list[Stage], seed: int) -> Iterator[TrainingProgress]:
    import orbax.checkpoint as ocp  # these are slow to import

    from hla_jax.tools.demo.examples import Examples
    from hla_jax.tools.demo.learner import Learner
    from hla_jax.tools.demo.weights import as_stored, init_weights, write_weights

    release = read_release(recipe.demo_config())
    (folder / "config.json").write_text(json.dumps(recipe.demo_config(), indent=2) + "\n")
    write_byte_vocabulary(folder, recipe.IMAGE_SETTINGS)
    examples = Examples(prompt_reader(release, folder), seed)
    model = describe_model(read_release(recipe.demo_config(quantised=False)))
    weights = init_weights(model, seed)
    with checkpoint_manager(folder / _STATE) as saved:
        done, before = saved.latest_step() or 0, 0
        for stage in stages:
            first, before = done - before, before + stage.steps
            if first > stage.steps:
                continue
            learner = Learner(model, stage)
            state = learner.start(as_stored(release, weights) if stage.last else weights)
            if first > 0:
                state = saved.restore(done, args=ocp.args.StandardRestore(state))
            for start in range(first, stage.steps, _SAVED_EVERY):
                steps, history = range(start, min(start + _SAVED_EVERY, stage.steps)), []
                for step in steps:
                    state, metrics = learner.update(state, *examples.batch(stage, step))
                    history.append(metrics)
                loss, accuracy = jax.tree.map(lambda *each: float(np.mean(each)), *history)
                if not np.isfinite(loss):
                    raise NonFiniteError(f"training diverged in its {stage.name} stage; try another seed")
                saved.save(done := done + len(steps), args=ocp.args.StandardSave(state))
                yield TrainingProgress(stage.name, steps.stop, stage.steps, loss, accuracy)
            weights = state[0]
    write_weights(folder, release, weights)
