"""The engine's own programs, traced from shapes alone: for plans, and to see which kernels they call."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Traced

import pallas_kernels as pk
from hla_jax.engine.bundles import Bundle
from hla_jax.engine.sampling import SamplingMetadata, as_columns
from hla_jax.engine.step_ends import SamplerInputs, end_step
from hla_jax.layers import programs
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.drafted_rows import DraftedRows, RowSubset
from hla_jax.layers.executor import Flattener
from hla_jax.layers.layer_runs import jitted_run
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
        return self.layers(range(index, index + 1))

    def verifying_layer(self, index: int, drafting: int, drafted_rows: int) -> Traced:
        """Traces a layer in a step where `drafting` sequences have at most `drafted_rows` drafts in all."""
        stage = self.stages[self.model.stages[index]]

        def subset(count: int, rows: int) -> RowSubset:
            fields = (count + 1,), (count,), (count,), (count, 1)
            return RowSubset(pk.Sequences._make(_by_rank(stage, *x) for x in fields), _by_rank(stage, rows))

        certain = subset(self._fields[1][0], self._tokens)
        drafted = DraftedRows(certain, subset(drafting, drafted_rows), certain.rows)
        return self.layers(range(index, index + 1), drafted)

    def layers(self, run: range, drafted: DraftedRows | None = None) -> Traced:
        """Traces consecutive layers of one stage as one program, as a decode step runs them."""
        stage, layers = self.stages[self.model.stages[run.start]], [self.model.layers[at] for at in run]
        carry, flats = self.carry(stage), list(map(Flattener.of, layers))
        if reusing := [at for at in run if self.model.config.layers[at].mixer.reuses_selection]:
            rows = len(carry.first_bad), self.model.config.selection_of(reusing[0]).most_selected
            carry = carry._replace(shared_selection=_shape(stage, rows, jnp.int32, PER_DEVICE))
        program: Any = jitted_run(programs.LayersProgram(stage, tuple(flat.structure for flat in flats)))
        weights: list[programs.Leaves] = list(map(Flattener.leaves, flats, layers))
        caches = self.caches[run.start : run.stop]
        arguments = programs.LayerArguments(weights, caches, carry, self.sequences(stage), _ints(stage))
        return program.trace(*arguments._replace(drafted=drafted))

    def final_norm(self) -> Traced:
        stage = self.stages[-1]
        arrays = self._port.leaves(self.model.output_port), self.carry(stage), self.sequences(stage)
        return programs.jitted(stage, programs.final_norm).trace(
            stage, self._port.structure, self._depth, *arrays
        )

    def head(self, rows: int = 1) -> Traced:
        stage, matrix = self.model.stage_contexts(split=False)[-1], Flattener.of(self.model.output_matrix)
        hidden = _by_rank(stage, self._tokens, self.model.config.width, dtype=self.model.dtype)
        arrays = self._head_weights(stage), hidden, _ints(stage, rows), _ints(stage)
        return programs.jitted(stage, programs.lm_head).trace(stage, matrix.structure, *arrays)

    def end(self) -> Traced:
        """Traces the last program of a step on a mesh or an accelerator: final norm, head and sampler."""
        stage, ranks, model = self.stages[-1], self.stages[-1].ranks, self.model
        rows = np.zeros(ranks * self._fields[1][0], np.int32)
        choices, used = as_columns([SamplingMetadata()] * len(rows)), np.zeros(ranks, np.int32)
        inputs = Bundle.of(SamplerInputs(rows, choices, used, np.zeros((ranks, 2), np.int32)), ranks)
        inputs = inputs.with_words(_by_rank(stage, 1, inputs.words.shape[1]))
        static = stage, self._port.structure, Flattener.of(model.output_matrix).structure, self._depth, False
        weights = self._port.leaves(model.output_port), self._head_weights(stage)
        end = stage.programs.jit(end_step, len(static), donated=1)
        return end.trace(*static, None, *weights, self.carry(stage), self.sequences(stage), inputs)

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

    def _head_weights(self, stage: StageContext) -> list[Any]:
        """A tied head is copied to the last stage."""
        return [
            _shape(stage, leaf.shape, leaf.dtype, getattr(getattr(leaf, "sharding", None), "spec", None))
            for leaf in Flattener.of(self.model.output_matrix).leaves(self.model.output_matrix)
        ]


def _shape(stage: StageContext, shape: tuple[int, ...], dtype: Any, spec: PartitionSpec | None = None) -> Any:
    sharding = NamedSharding(stage.devices, spec or PartitionSpec()) if stage.devices else None
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def _by_rank(stage: StageContext, count: int, *row: int, dtype: Any = jnp.int32) -> Any:
    return _shape(stage, (stage.ranks * count, *row), dtype, BY_RANK)


def _ints(stage: StageContext, *shape: int) -> Any:
    return _shape(stage, shape, jnp.int32)
