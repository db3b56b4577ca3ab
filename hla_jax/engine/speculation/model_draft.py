"""Runs a `DraftModel` after each step, on the last pipeline stage, with its cache beside the target's."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int

import pallas_kernels as pk
from hla_jax.engine.buckets import fitting, sequence_buckets
from hla_jax.engine.bundles import Bundle
from hla_jax.engine.moves import specs_of
from hla_jax.engine.sampling import SamplingMetadata, as_columns
from hla_jax.engine.scheduler import Chunk
from hla_jax.engine.speculation.draft import Draft, DraftSequence, DraftStep
from hla_jax.engine.step_sampler import sample_step
from hla_jax.layers.draft_model import DraftModel, Target
from hla_jax.layers.executor import Flattener
from hla_jax.layers.stage import BY_RANK, StageContext
from pallas_kernels.lookup import take_slots


class _Observed(NamedTuple):
    """The tokens that the target has kept, packed without the rejected ones."""

    sequences: pk.Sequences
    rows: Int[Any, " tokens"]
    """Their rows in the target's step, counted within the rank."""
    following: Int[Any, " tokens"]
    last_rows: Int[Any, " places"]
    """The last token of each sequence that wants drafts."""


class _Anchors(NamedTuple):
    sequences: pk.Sequences
    ids: Int[Any, " places"]
    choices: SamplingMetadata


class ModelDraft(Draft):
    """Drafts with a `DraftModel`. It samples with the target's noise, so that the two agree more often."""

    def __init__(self, module: DraftModel) -> None:
        self.module, self.hook_points = module, module.hook_points
        self.default_tokens, self.max_tokens = module.default_tokens, module.max_tokens

    def propose(self, step: DraftStep) -> Sequence[Sequence[int]]:
        last, runner = self._observe(step), step.runner
        if not (wanting := [each for each in step.sequences if each.count]):
            return [()] * len(step.sequences)
        ranks = [each.chunk.rank for each in wanting]
        places = fitting(sequence_buckets(runner.most_drafting), max(map(ranks.count, ranks)))
        chunks = list(_packed(map(_anchor_of, wanting), places))
        choices = [SamplingMetadata()] * (runner.ranks * places)
        for chunk in chunks:
            choices[chunk.row] = chunk.request.draft_choice(chunk.start)
        # Two programs are compiled: one for a single token, as in a probe, and one for all.
        count = 1 if all(each.count == 1 for each in wanting) else runner.budget.draft_tokens
        rows = iter(self._propose(runner, last, chunks, choices, count)[[chunk.row for chunk in chunks]])
        return [next(rows).tolist() if each.count else () for each in step.sequences]

    def warm_up(self, step: DraftStep) -> None:
        """Compiles the programs that may follow a step of this shape, which has no sequences."""
        last, runner = self._observe(step), step.runner
        kinds = SamplingMetadata(), SamplingMetadata(temperature=1.0)
        counts = sorted({1, runner.budget.draft_tokens})
        for places, choice, count in itertools.product(sequence_buckets(runner.most_drafting), kinds, counts):
            self._propose(runner, last, [], [choice] * (runner.ranks * places), count)

    def _observe(self, step: DraftStep) -> Any:
        runner, bucket = step.runner, step.shape.rows
        kept = [each.chunk._replace(stop=each.positions.stop, drafts=()) for each in step.sequences]
        chunks = list(_packed(kept, bucket))
        rows, following = np.zeros((2, runner.ranks * bucket), np.int32)
        last_rows, used = np.zeros((runner.ranks, runner.most_drafting), np.int32), [0] * runner.ranks
        for each, chunk in zip(step.sequences, chunks, strict=True):
            rows[chunk.rows] = np.arange(each.rows.start, each.rows.stop) % bucket
            following[chunk.rows] = chunk.request.tokens_after(each.positions)
            if each.count:
                last_rows[chunk.rank, used[chunk.rank]] = (chunk.rows.stop - 1) % bucket
                used[chunk.rank] += 1
        _, sequences = runner.pack(chunks, bucket, step.shape.sequences, with_ids=False)
        values = [step.values[name] for name in self.hook_points]
        return self._run(
            runner, (_observe,), values, _Observed(sequences, rows, following, last_rows.ravel())
        )

    def _propose(
        self, runner: Any, last: Any, chunks: Sequence[Chunk], choices: Sequence[SamplingMetadata], count: int
    ) -> Int[np.ndarray, "places count"]:
        places, columns = len(choices) // runner.ranks, as_columns(choices)
        ids, sequences = runner.pack(chunks, places, places)
        tokens = self._run(
            runner, (_propose, count, columns.is_plain), last, _Anchors(sequences, ids, columns)
        )
        return runner.fetch(tokens)

    def _run(self, runner: Any, program: tuple[Any, ...], arrays: Any, from_host: Any) -> Any:
        stage, storage = runner.last_stage, runner.storage
        own = slice(storage.draft_layers.start, None)
        structures, weights = zip(
            (self._flat.structure, self._flat.leaves(self.module)),
            *runner.executor.shared_weights(),
            strict=True,
        )
        inputs = stage.args_by_rank(Bundle.of(from_host, stage.ranks))
        run = stage.programs.get(_jitted, stage, structures, specs_of(stage, storage.caches[own]), *program)
        storage.caches[own], results = run(storage.caches[own], weights, arrays, inputs)
        return results

    @functools.cached_property
    def _flat(self) -> Flattener:
        return Flattener.of(self.module)


def _anchor_of(sequence: DraftSequence) -> Chunk:
    return sequence.chunk._replace(start=sequence.positions.stop, stop=sequence.positions.stop + 1, drafts=())


def _packed(chunks: Any, bucket: int) -> Iterator[Chunk]:
    """Gives the chunks consecutive rows, from the start of their rank's `bucket` rows."""
    for rank, own in itertools.groupby(chunks, key=lambda chunk: chunk.rank):
        row = rank * bucket
        for chunk in own:
            yield chunk._replace(row=row)
            row += chunk.stop - chunk.start


def _jitted(
    stage: StageContext, structures: tuple[Any, ...], specs: tuple[Any, ...], body: Any, *static: Any
) -> Callable[..., Any]:
    def on_device(caches: Any, weights: Any, arrays: Any, inputs: Bundle) -> Any:
        module, *shared = map(jax.tree.unflatten, structures, weights)
        return body(stage, module, Target(*shared), caches, arrays, inputs.opened(), *static)

    def draft(caches: Any, weights: Any, arrays: Any, inputs: Bundle) -> Any:
        cache_specs = jax.tree.unflatten(jax.tree.structure(caches), specs) if specs else BY_RANK
        weight_specs = tuple(map(stage.weight_specs, map(jax.tree.unflatten, structures, weights)))
        on_each = stage.shard_map(
            on_device, (cache_specs, weight_specs, BY_RANK, BY_RANK), (cache_specs, BY_RANK)
        )
        return on_each(caches, weights, arrays, inputs)

    return jax.jit(draft, donate_argnums=0)


def _observe(
    stage: StageContext, module: DraftModel, target: Target, caches: Any, values: list[Array], kept: _Observed
) -> tuple[Any, Any]:
    values = [take_slots(each, kept.rows, backend=stage.backend) for each in values]
    batch = stage.batch(kept.sequences, len(kept.rows))
    caches, carried = module.observe(values, kept.following, caches, batch, target)
    return caches, jax.tree.map(lambda x: take_slots(x, kept.last_rows, backend=stage.backend), carried)


def _propose(
    stage: StageContext,
    module: DraftModel,
    target: Target,
    caches: Any,
    last: Any,
    anchors: _Anchors,
    count: int,
    plain: bool,
) -> tuple[Any, Array]:
    sequences, ids, choices = anchors

    def choose(logits: Array, nth: int) -> Array:
        own, used = choices._replace(draw=choices.draw + nth), sequences.boundaries[-1]
        return sample_step(logits, own, used, None, None, plain=plain, backend=stage.backend)[0].token

    last = jax.tree.map(lambda x: x[: len(ids)], last)
    return module.propose(last, ids, caches, stage.batch(sequences, len(ids)), target, choose, count)
