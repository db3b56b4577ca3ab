"""Compiles every program of an engine, by running steps that are all padding."""

from typing import Any

from hla_jax.engine import sampling
from hla_jax.engine.buckets import HEAD_ROWS, fitting
from hla_jax.engine.clock import Clock
from hla_jax.engine.runner import LayersOutput, ModelRunner, PaddedShape
from hla_jax.engine.sampling import SamplingMetadata
from hla_jax.engine.speculation.speculator import Speculator
from hla_jax.engine.step_sampling import InOneProgram, Wanted


def warm_up(runner: ModelRunner, clock: Clock, speculator: Speculator | None) -> None:
    for shape in runner.shapes():
        output = _empty_step(runner, shape)
        if runner.images:
            runner.warm_up_image_rows(shape)
        next_ids = _warm_up_blocks(runner, output)
        if runner.ends:
            next_ids = _warm_up_ends(runner, clock, output)
        if speculator:
            speculator.warm_up(output)
        if runner.can_run_ahead and shape.is_decode and next_ids is not None:
            _empty_step(runner, shape, next_ids)
    runner.processors.release()
    runner.storage.warm_up(slot=0, page=0)


def _empty_step(runner: ModelRunner, shape: PaddedShape, input_ids: Any = None) -> LayersOutput:
    return next(filter(None, runner.execute([], input_ids=input_ids, shape=shape)))


def _warm_up_blocks(runner: ModelRunner, output: LayersOutput) -> Any:
    """Returns the tokens of a block that has all the step's rows, if there is such a block."""
    normed = runner.final_norm(output)
    runner.fetch(normed.first_bad)
    rows = len(normed.hidden)
    for count in HEAD_ROWS[: HEAD_ROWS.index(fitting(HEAD_ROWS, min(rows, HEAD_ROWS[-1]))) + 1]:
        sampling.warm_up(logits := runner.logits(normed.hidden, [0] * count))
    return sampling.Samples(logits, [SamplingMetadata()]).tokens if rows <= len(logits) else None


def _warm_up_ends(runner: ModelRunner, clock: Clock, output: LayersOutput) -> Any:
    nobody: Any = None
    for choice in sampling.kinds_of_choice():
        started = InOneProgram(runner, clock, output, [Wanted(nobody, 0, 0)], [choice], slots=[0])
        started.wait()
    return started.next_ids
