"""Tells the layers which rows are drafts, and later replays the accepted ones into the recurrent state."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

import pallas_kernels as pk
from hla_jax.engine.bundles import Bundle
from hla_jax.engine.moves import specs_of
from hla_jax.engine.scheduler import Chunk
from hla_jax.engine.storage import Storage
from hla_jax.layers.drafted_rows import DraftedRows, Replay, RowSubset
from hla_jax.layers.programs import LayerRecord
from hla_jax.layers.stage import BY_RANK, StageContext

_NO_ROW = np.iinfo(np.int32).max


class StepDrafts:
    """The drafts of one step, in which each rank has `bucket` rows and `count` sequences.

    Of those, at most `drafting` sequences have drafts, with at most `capacity` rows in all.
    """

    def __init__(
        self, chunks: Sequence[Chunk], ranks: int, bucket: int, count: int, drafting: int, capacity: int
    ) -> None:
        self._sizes = ranks, drafting, capacity
        certain = _subset([(chunk, chunk.row % bucket) for chunk in chunks], ranks, count, bucket)
        drafts = [chunk.draft_chunk() for chunk in chunks if chunk.drafts]
        drafted = _subset([(chunk, chunk.row % bucket) for chunk in drafts], *self._sizes)
        self.rows = DraftedRows(certain, drafted, _places(certain, ranks, bucket))
        self._places = _places(drafted, ranks, bucket)

    def commit(self, storage: Storage, records: Mapping[int, LayerRecord], accepted: Sequence[Chunk]) -> None:
        """Advances the state over `accepted`, which has at most one run of drafted rows of each sequence."""
        subset = _subset([(chunk, self._places[chunk.row]) for chunk in accepted], *self._sizes)
        for stage, layers in storage.by_stage(layer for layer in sorted(records) if records[layer].replays):
            pairs = [(layer, replay) for layer in layers for replay in records[layer].replays]
            states = [storage.arrays(layer, replay.leaves) for layer, replay in pairs]
            replays = [replay for _, replay in pairs]
            commit = stage.programs.get(_jitted, stage, specs_of(stage, (states, replays)))
            states = commit(states, replays, stage.args_by_rank(Bundle.of(subset, stage.ranks)))
            for (layer, replay), state in zip(pairs, states, strict=True):
                storage.replace(layer, replay.leaves, state)


def _subset(runs: Sequence[tuple[Chunk, int]], ranks: int, count: int, capacity: int) -> RowSubset:
    """Packs each chunk's positions from `start` to `stop`, which begin at the row that is paired with it."""
    rows, boundaries = np.full((ranks, capacity), _NO_ROW, np.int32), np.zeros((ranks, count + 1), np.int32)
    past, slots = np.zeros((2, ranks, count), np.int32)
    for rank, own in itertools.groupby(runs, key=lambda run: run[0].rank):
        for nth, (chunk, first) in enumerate(own):
            used, length = boundaries[rank, nth], chunk.stop - chunk.start
            rows[rank, used : used + length], boundaries[rank, nth + 1 :] = (
                first + np.arange(length),
                used + length,
            )
            past[rank, nth], slots[rank, nth] = chunk.start, chunk.allocation.slot
    no_pages = np.zeros((ranks * count, 1), np.int32)
    return RowSubset(
        pk.Sequences._make((boundaries.ravel(), past.ravel(), slots.ravel(), no_pages)), rows.ravel()
    )


def _places(subset: RowSubset, ranks: int, bucket: int) -> np.ndarray:
    """Returns the place in `subset` of each row of the step. A row that it lacks gets `_NO_ROW`."""
    places = np.full((ranks, bucket), _NO_ROW, np.int32)
    for own, rows in zip(places, subset.rows.reshape(ranks, -1), strict=True):
        used = rows[rows != _NO_ROW]
        own[used] = np.arange(len(used))
    return places.ravel()


def _jitted(stage: StageContext, specs: tuple[Any, ...]) -> Callable[..., list[list[Array]]]:
    def on_device(states: list[list[Array]], replays: list[Replay], inputs: Bundle) -> list[list[Array]]:
        accepted = inputs.opened()
        return [each.run(state, accepted, stage.backend) for state, each in zip(states, replays, strict=True)]

    def commit(states: list[list[Array]], replays: list[Replay], inputs: Bundle) -> list[list[Array]]:
        own, kept = (
            jax.tree.unflatten(jax.tree.structure((states, replays)), specs) if specs else (None, None)
        )
        return stage.shard_map(on_device, (own, kept, BY_RANK), own)(states, replays, inputs)

    return jax.jit(commit, donate_argnums=0)
