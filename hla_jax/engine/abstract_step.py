"""The engine's own programs, traced from shapes alone: for plans, and to see which kernels they call."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Traced

import pallas_kernels as pk
from hla_jax.layers import programs
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.executor import Flattener
from hla_jax.layers.model import Model
from hla_jax.layers.stage import BY_RANK, PER_DEVICE, StageContext
from pallas_kernels.dispatch import dispatched


class AbstractStep:
    """Traces a step in which each rank has `tokens` tokens of `sequences` sequences, of up to `context`."""

    def __init__(
        self, model: Model, size: CacheSpec, tokens: int, sequences: int, context: int, split: bool
    ) -> None:
        self.model, self.stages, self.caches = model, model.stage_contexts(split), model.describe_cache(size)
        pages = min(size.pages, -(-context // size.page_size))
        self._tokens = tokens
        self._fields = [(sequences + 1,), (sequences,), (sequences,), (sequences, pages)]
        self._port, self._depth = Flattener.of(model.output_port), model.config.depth

    def embedding(self) -> Traced:
        stage, table = self.stages[0], Flattener.of(self.model.embedding)
        arrays = table.leaves(self.model.embedding), _by_rank(stage, self._tokens), self.sequences(stage)
        structures = self._port.structure, table.structure
        return programs.jitted(stage, programs.embed).trace(
            stage, *structures, self._depth, frozenset(), *arrays
        )

    def layer(self, index: int) -> Traced:
        stage, layer = self.stages[self.model.stages[index]], self.model.layers[index]
        carry, flat = self.carry(stage), Flattener.of(layer)
        if layer.mixer.config.reuses_selection:
            rows = len(carry.first_bad), self.model.config.selection_of(index).most_selected
            carry = carry._replace(shared_selection=_shape(stage, rows, jnp.int32, PER_DEVICE))
        run: Any = programs.LayersProgram(stage, (flat.structure,)).jitted()
        sequences = self.sequences(stage)
        return run.trace([flat.leaves(layer)], [self.caches[index]], carry, sequences, _ints(stage))

    def final_norm(self) -> Traced:
        stage = self.stages[-1]
        arrays = self._port.leaves(self.model.output_port), self.carry(stage), self.sequences(stage)
        return programs.jitted(stage, programs.final_norm).trace(
            stage, self._port.structure, self._depth, *arrays
        )

    def head(self, rows: int = 1) -> Traced:
        stage, matrix = self.model.stage_contexts(split=False)[-1], Flattener.of(self.model.output_matrix)
        # A tied head is copied to the last stage.
        weights = [
            _shape(stage, leaf.shape, leaf.dtype, getattr(getattr(leaf, "sharding", None), "spec", None))
            for leaf in matrix.leaves(self.model.output_matrix)
        ]
        hidden = _by_rank(stage, self._tokens, self.model.config.width, dtype=self.model.dtype)
        arrays = weights, hidden, _ints(stage, rows), _ints(stage)
        return programs.jitted(stage, programs.lm_head).trace(stage, matrix.structure, *arrays)

    def backends(self) -> dict[str, str]:
        """Finds the backend of each operator in these programs. Several are joined with "+"."""
        layers = self.model.layers
        kinds = {(layer.mixer.config, jax.tree.structure(layer)): at for at, layer in enumerate(layers)}
        found = defaultdict[str, set[str]](set)
        for traced in (*map(self.layer, kinds.values()), self.final_norm(), self.head()):
            for operator, backend in dispatched(traced.jaxpr):
                found[operator].add(backend)
        return {operator: "+".join(sorted(backends)) for operator, backends in sorted(found.items())}

    def carry(self, stage: StageContext) -> programs.Carry:
        carry = self.embedding().out_info[0]
        return jax.tree.map(lambda x: _shape(stage, x.shape, x.dtype, PER_DEVICE), carry)

    def sequences(self, stage: StageContext) -> pk.Sequences:
        return pk.Sequences._make(_by_rank(stage, *shape) for shape in self._fields)


def _shape(stage: StageContext, shape: tuple[int, ...], dtype: Any, spec: PartitionSpec | None = None) -> Any:
    sharding = NamedSharding(stage.devices, spec or PartitionSpec()) if stage.devices else None
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def _by_rank(stage: StageContext, count: int, *row: int, dtype: Any = jnp.int32) -> Any:
    return _shape(stage, (stage.ranks * count, *row), dtype, BY_RANK)


def _ints(stage: StageContext, *shape: int) -> Any:
    return _shape(stage, shape, jnp.int32)
