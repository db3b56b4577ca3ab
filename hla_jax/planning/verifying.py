"""The memory that a step takes to verify drafted tokens, from the engine's own programs."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from hla_jax.cache.pools import shard_bytes
from hla_jax.cache.size import CacheSize
from hla_jax.config import ModelConfig
from hla_jax.engine.abstract_step import AbstractStep
from hla_jax.engine.speculation.settings import Speculation
from hla_jax.layers.cost import FLOAT_BYTES
from hla_jax.layers.drafted_rows import Replay
from hla_jax.layers.hook_points import row_shapes
from hla_jax.layers.model import Model


class ReplayShare(NamedTuple):
    """A device's bytes for undoing rejected tokens in some layers."""

    row: int = 0  # the kept inputs of one drafted token
    fixed: int = 0  # the operators' weights, if a mixer computes them
    working_copy: int = 0  # one sequence's state in the largest layer

    def plus(self, layer: "ReplayShare", count: int) -> "ReplayShare":
        """Adds `count` such layers. They use the working copy one after another."""
        row, fixed = self.row + count * layer.row, self.fixed + count * layer.fixed
        return ReplayShare(row, fixed, max(self.working_copy, layer.working_copy))


class Replays:
    """Traces each kind of layer once, on one device, since a search asks about thousands of meshes."""

    def __init__(self, model: Model, one_slot: CacheSize) -> None:
        self._step = AbstractStep(model, one_slot, tokens=4, sequences=2, context=1, split=False)
        self._traced = functools.cache(self._trace)

    def share(self, layer: int, cache: Any) -> ReplayShare:
        """`cache` is one slot on a mesh. A device computes the heads of its state, and keeps their inputs."""
        whole, own = jax.tree.leaves(self._step.caches[layer]), jax.tree.leaves(cache)
        row = fixed = copy = 0
        for replay in self._traced(layer):
            state, held = (shard_bytes([each[nth] for nth in replay.leaves]) for each in (whole, own))
            row += shard_bytes(replay.inputs) * held // state
            fixed += shard_bytes(replay.weights) * held // state
            copy += held
        return ReplayShare(row, fixed, copy)

    def _trace(self, layer: int) -> Sequence[Replay]:
        carry, *_ = self._step.verifying_layer(layer, drafting=1, drafted_rows=1).out_info
        return carry.records[0].replays


def tap_row_bytes(config: ModelConfig, speculation: Speculation) -> int:
    """Counts one token's values at the draft's hook points, which stay until the draft has run."""
    shapes = (row_shapes(config)[name] for name in set(speculation.draft.hook_points))
    return FLOAT_BYTES * sum(math.prod(filter(None, shape)) for shape in shapes)
