"""Runs the training stages, with Orbax checkpoints so that a killed run can resume."""

import functools
import json
import os
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from hla_jax.checkpoint import disk
from hla_jax.checkpoint.description import describe_model
from hla_jax.checkpoint.destination import Destination
from hla_jax.checkpoint.prompt_files import prompt_reader
from hla_jax.checkpoint.source import BUNDLED
from hla_jax.checkpoint.synthetic import write_byte_vocabulary
from hla_jax.engine.options import EngineConfig
from hla_jax.errors import CheckpointError, ConfigError, NonFiniteError, brief, is_number, require_integer
from hla_jax.families import Fields, block_draft, read_release
from hla_jax.layers.draft_model import Target
from hla_jax.layers.initialisers import initialise
from hla_jax.loading import load
from hla_jax.tools.demo import recipe
from hla_jax.tools.demo.recipe import Stage
from hla_jax.training.checkpoints import checkpoint_manager
from hla_jax.training.parameters import flattened

FORMAT = 1
_STATE, _SAVED_EVERY, _DISK_BYTES = "training-state", 250, 16 << 20
_TEACHER = EngineConfig(max_sequences=64, device_tokens=2**15, prefix_cache=False)


class TrainingProgress(NamedTuple):
    stage: str
    step: int
    steps: int
    loss: float
    accuracy: dict[str, float]
    """The share of answer tokens that were right, by task, or for a draft of those that would be accepted.

    It and `loss` are means since the last report.
    """


def train(
    destination: str | os.PathLike[str],
    *,
    seed: int = 0,
    fraction: float = 1.0,
    force: bool = False,
    draft: bool = False,
    report: Callable[[TrainingProgress], object] | None = None,
) -> Path:
    """Trains the demo model from generated data, and writes it in the released layout.

    If it is stopped, the same call resumes from the last report.
    fraction: the share of each stage's usual steps to run.
    force: whether to replace a destination that exists, or an unfinished run with other settings.
    draft: whether to train, in its place, a DSpark draft for the bundled demo model.
    """
    require_integer("seed", seed, 0)
    if not is_number(fraction) or not 0 < fraction <= 100:
        raise ConfigError(f"fraction must be above 0 and at most 100, not {brief(fraction)}")
    run, usual = (_run_draft, [recipe.DRAFT_STAGE]) if draft else (_run, list(recipe.STAGES))
    stages = [stage._replace(steps=max(1, round(stage.steps * fraction))) for stage in usual]
    stamp = json.dumps({"format": FORMAT, "seed": int(seed), "stages": stages}).encode()
    with Destination(destination, BUNDLED, force) as target:
        if not force and target.has_other_draft(stamp):
            raise CheckpointError(
                f"{target.path} has an unfinished run with other settings; --force starts anew"
            )
        target.begin(_DISK_BYTES, stamp)
        with target.writing():
            for progress in run(target.draft, stages, int(seed)):
                if report:
                    report(progress)
        target.publish()
        disk.remove(target.path / _STATE)
    return target.path


def _run(folder: Path, stages: list[Stage], seed: int) -> Iterator[TrainingProgress]:
    from hla_jax.tools.demo.examples import Examples  # these are slow to import
    from hla_jax.tools.demo.learner import Learner
    from hla_jax.tools.demo.weights import as_stored, init_weights, write_weights

    release = read_release(recipe.demo_config())
    (folder / "config.json").write_text(json.dumps(recipe.demo_config(), indent=2) + "\n")
    write_byte_vocabulary(folder, recipe.IMAGE_SETTINGS)
    examples = Examples(prompt_reader(release, folder), seed)
    model = describe_model(read_release(recipe.demo_config(quantised=False)))
    weights = init_weights(model, seed)
    with checkpoint_manager(folder / _STATE) as saved:
        before = 0
        for stage in stages:
            if (saved.latest_step() or 0) <= before + stage.steps:
                learner, batch = Learner(model, stage), functools.partial(examples.batch, stage)
                state = learner.start(as_stored(release, weights) if stage.last else weights)
                weights = yield from _run_stage(stage, saved, before, state, learner.update, batch)
            before += stage.steps
    write_weights(folder, release, weights)


def _run_draft(folder: Path, stages: list[Stage], seed: int) -> Iterator[TrainingProgress]:
    from hla_jax.tools.demo.draft_examples import DraftExamples  # these are slow to import
    from hla_jax.tools.demo.draft_learner import DraftLearner
    from hla_jax.tools.demo.weights import write_weights

    llm, (stage,) = load(BUNDLED, "float32", engine=_TEACHER), stages
    release = block_draft.read(Fields(recipe.draft_config(), "config.json"), llm.config)
    (folder / "config.json").write_text(json.dumps(recipe.draft_config(), indent=2) + "\n")
    draft: Any = release.build()
    initialise(draft, seed)
    examples = DraftExamples(llm, draft.config, stage, seed)
    learner = DraftLearner(draft, Target(llm.model.embedding, llm.model.output_matrix), stage)
    with checkpoint_manager(folder / _STATE) as saved:
        trained = yield from _run_stage(
            stage, saved, 0, learner.start(), learner.update, lambda step: [examples.batch(step)]
        )
    write_weights(folder, release, flattened(trained))


def _run_stage(
    stage: Stage, saved: Any, before: int, state: Any, update: Callable[..., Any], batch: Callable[[int], Any]
) -> Generator[TrainingProgress, None, Any]:
    """Runs the steps that `saved` does not have yet, after `before` of other stages. Returns the weights."""
    import orbax.checkpoint as ocp  # it is slow to import

    if (first := (saved.latest_step() or 0) - before) > 0:
        state = saved.restore(before + first, args=ocp.args.StandardRestore(state))
    for start in range(first, stage.steps, _SAVED_EVERY):
        steps, history = range(start, min(start + _SAVED_EVERY, stage.steps)), []
        for step in steps:
            state, metrics = update(state, *batch(step))
            history.append(metrics)
        loss, accuracy = jax.tree.map(lambda *each: float(np.mean(each)), *history)
        if not np.isfinite(loss):
            raise NonFiniteError(f"training diverged in its {stage.name} stage; try another seed")
        saved.save(before + steps.stop, args=ocp.args.StandardSave(state))
        yield TrainingProgress(stage.name, steps.stop, stage.steps, loss, accuracy)
    return state[0]
