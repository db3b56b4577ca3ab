"""Dispatches the programs of a forward pass from the host, for the engine and for `Model.__call__`."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

import pallas_kernels as pk
from hla_jax.layers import programs
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.drafted_rows import DraftedRows
from hla_jax.layers.hook_runner import HookRunner
from hla_jax.layers.hooks import Patch
from hla_jax.layers.layer_runs import cut_into_runs, jitted_run
from hla_jax.layers.mesh_experts import ExpertCopies
from hla_jax.layers.mixer import Cache
from hla_jax.layers.programs import (
    Carry,
    ImageFeatures,
    LayerArguments,
    LayerRecord,
    LayerResults,
    LayersProgram,
    Leaves,
    StepOutput,
)
from hla_jax.layers.stage import StageContext
from hla_jax.layers.weights import named_weights, spec_of


class Flattener(NamedTuple):
    """How a module or a weight flattens. Values are looked up at each step, so new ones take effect."""

    structure: Any
    getters: list[Callable[[Any], nnx.Variable]]

    @classmethod
    def of(cls, module: Any) -> "Flattener":
        getters = [
            operator.attrgetter(path) if path else lambda own: own for path, _ in named_weights(module)
        ]
        return cls(jax.tree.structure(module), getters)

    def leaves(self, module: Any) -> list[Array]:
        return [get(module).get_raw_value() for get in self.getters]


class Observer(Protocol):
    """Reads and replaces the values at hook points, on the host. `layer` is None before the first."""

    @property
    def names(self) -> frozenset[str]:
        """The hook points to record, without the prefix of their layer."""

    def patch(self, layer: int | None, rows: int) -> Patch | None: ...

    def receive(self, layer: int | None, values: Mapping[str, np.ndarray]) -> None: ...


class Grouping(NamedTuple):
    """Says which layers run in one dispatch."""

    layers: int = 1
    most_runs: int = 0
    """If given, a stage takes at most this many dispatches, of any number of layers."""


LAYER_BY_LAYER = Grouping()


class LayerGroup(NamedTuple):
    """Consecutive layers that run in one dispatch."""

    layers: range
    program: LayersProgram
    jitted: Callable[..., LayerResults]
    first_layer: Any
    number: int
    """The value of `first_layer`, on the host."""

    def with_hooks(self, fields: frozenset[str]) -> "LayerGroup":
        return self._replace(program=dataclasses.replace(self.program, hooked=fields)) if fields else self

    def run(self, arguments: LayerArguments, hooks: HookRunner | None) -> LayerResults:
        program = self.program
        if not (hooks and program.hooked):
            return self.jitted(*arguments)
        arguments = program.with_scratch(arguments)
        answer = functools.partial(hooks.answer, program.stage, self.number)
        carry, caches, recorded = program.cut(arguments)(arguments, answer)
        return carry, [None] if program.scratch else caches, recorded


Dispatch = Callable[[LayerGroup, LayerArguments, HookRunner | None], LayerResults]


class Executor:
    """Runs a `Model`. Its methods only queue work on the devices, unless they get an observer or hooks."""

    def __init__(
        self,
        model: Any,
        scratch: CacheSpec | None = None,
        remat: bool = False,
        taps: Mapping[int, frozenset[str]] = {},
    ) -> None:
        """With a `scratch` size, the layers keep no cache, and JAX's transformations can be applied.

        `taps` are the hook points that a draft reads, by layer.
        """
        self._model, self._scratch, self._remat = model, scratch, remat
        self._taps = [taps.get(at, frozenset()) for at in range(len(model.layers))]
        self._programs = model.programs  # the stages refer to it only weakly
        self._layers = [Flattener.of(layer) for layer in model.layers]
        self._port, self._table, self._head = map(
            Flattener.of, (model.output_port, model.embedding, model.output_matrix)
        )
        self._stages = model.stage_contexts(split=False)
        self._groups: dict[tuple[StageContext, Grouping, frozenset[str]], list[LayerGroup]] = {}
        self._embedding_copy: tuple[Array, Array] | None = None

    def embed(
        self,
        stage: StageContext,
        ids: Any,
        sequences: pk.Sequences,
        features: ImageFeatures | None = None,
        observer: Observer | None = None,
        hooks: HookRunner | None = None,
    ) -> tuple[Carry, pk.Sequences]:
        if hooks and "embedded" in hooks.fields_in(None):
            rows = self.embeddings(stage, ids, sequences)
            rows = jnp.where(features.is_image[:, None], features.rows, rows) if features else rows
            features = ImageFeatures(hooks.apply(stage, "embedded", rows), ids == ids)
        static = (
            stage,
            self._port.structure,
            self._table.structure,
            self._model.config.depth,
            _names(observer),
        )
        table, patch = self._table.leaves(self._model.embedding), _patch(stage, observer, None, len(ids))
        embed = programs.jitted(stage, programs.embed)
        carry, sequences, recorded = embed(*static, table, ids, sequences, features, patch)
        _report(stage, observer, None, recorded)
        return carry, sequences

    def embeddings(
        self, stage: StageContext, ids: Any, sequences: pk.Sequences
    ) -> Float[Array, "tokens width"]:
        lookup, table = programs.jitted(stage, programs.embeddings), self._table.leaves(self._model.embedding)
        return lookup(stage, self._table.structure, table, ids, sequences)

    def run_stage(
        self,
        stage: StageContext,
        carry: Carry,
        caches: list[Cache],
        sequences: pk.Sequences,
        grouping: Grouping = LAYER_BY_LAYER,
        observer: Observer | None = None,
        dispatch: Dispatch | None = None,
        hooks: HookRunner | None = None,
        copies: list[ExpertCopies | None] | None = None,
        drafted: DraftedRows | None = None,
        records: dict[int, LayerRecord] | None = None,
    ) -> Carry:
        """Runs a stage's layers, and replaces their entries of `caches`. `dispatch` may run each group.

        It adds to `records` the layers' taps, and what replays the `drafted` rows.
        """
        rows = stage.step_rows(carry.first_bad)
        for group in self.groups(stage, LAYER_BY_LAYER if observer or hooks else grouping, _names(observer)):
            group = group.with_hooks(hooks.fields_in(group.number)) if hooks else group
            own = slice(group.layers.start, group.layers.stop)
            patch = _patch(stage, observer, group.layers.start, rows)
            weights: list[Leaves] = [self._layers[at].leaves(self._model.layers[at]) for at in group.layers]
            others = group.first_layer, patch, copies and copies[own], drafted
            arguments = LayerArguments(weights, caches[own], carry, sequences, *others)
            carry, caches[own], recorded = (dispatch or LayerGroup.run)(group, arguments, hooks)
            _report(stage, observer, group.layers.start, recorded)
            if carry.records:
                if records is not None:
                    whole = map(LayerRecord.with_weights, carry.records, weights)
                    records.update(zip(group.layers, whole, strict=True))
                carry = carry._replace(records=())
        return carry

    def final_norm(
        self, stage: StageContext, carry: Carry, sequences: pk.Sequences, hooks: HookRunner | None = None
    ) -> StepOutput:
        port, depth = self._port.leaves(self._model.output_port), self._model.config.depth
        final_norm = programs.jitted(stage, programs.final_norm)
        output = final_norm(stage, self._port.structure, depth, port, carry, sequences)
        return output._replace(hidden=hooks.apply(stage, "final_hidden", output.hidden)) if hooks else output

    def logits(
        self, hidden: Float[Array, "tokens width"], rows: Any, used: Any, asynchronous: bool = False
    ) -> Float[Array, "rows vocab"]:
        program = programs.asynchronous_lm_head if asynchronous else programs.lm_head
        lm_head = programs.jitted(stage := self._stages[-1], program)
        return lm_head(stage, self._head.structure, self.head_weights(), hidden, rows, used)

    def groups(
        self, stage: StageContext, grouping: Grouping = LAYER_BY_LAYER, record: frozenset[str] = frozenset()
    ) -> list[LayerGroup]:
        if (key := (stage, grouping, record)) not in self._groups:
            self._groups[key] = list(self._new_groups(*key))
        return self._groups[key]

    def _new_groups(
        self, stage: StageContext, grouping: Grouping, record: frozenset[str]
    ) -> Iterator[LayerGroup]:
        own, (size, most_runs) = self._model.layers_of_stage(stage.index), grouping
        runs = [range(start, start + size) for start in range(0, len(own), size)]
        if most_runs:
            runs = cut_into_runs([(self._layers[at].structure, self._taps[at]) for at in own], most_runs)
        for layers in (own[run.start : run.stop] for run in runs):
            structures = tuple(self._layers[at].structure for at in layers)
            taps = tuple(self._taps[at] for at in layers)
            program = LayersProgram(
                stage, structures, record, self._scratch, remat=self._remat, taps=taps if any(taps) else ()
            )
            number = np.int32(self._model.config.first_layer + layers.start)
            on_device = number if self._scratch else stage.put(number)
            jitted = jitted_run(program) if most_runs else program.jitted()
            yield LayerGroup(layers, program, jitted, on_device, int(number))

    def head_weights(self) -> list[Array]:
        """Returns the head's arrays, on the last stage."""
        if self._model.config.tied_head:
            return self._embedding_on_last_stage()
        return self._head.leaves(self._model.head)

    def shared_weights(self) -> list[tuple[Any, list[Array]]]:
        """Returns the structures and arrays of the embedding and the head, on the last stage, for a draft."""
        embedding = self._table.structure, self._embedding_on_last_stage()
        return [embedding, (self._head.structure, self.head_weights())]

    def _embedding_on_last_stage(self) -> list[Array]:
        table, first, last = self._model.embedding, self._stages[0], self._stages[-1]
        weights = self._table.leaves(table)
        if first is last:
            return weights
        if not self._embedding_copy or self._embedding_copy[0] is not weights[0]:
            self._embedding_copy = weights[0], last.receive(weights[0], first, spec_of(table))
        return [self._embedding_copy[1]]


def _names(observer: Observer | None) -> frozenset[str]:
    return observer.names if observer else frozenset()


def _patch(stage: StageContext, observer: Observer | None, layer: int | None, rows: int) -> Patch | None:
    return jax.tree.map(stage.put_rows, observer.patch(layer, rows)) if observer else None


def _report(
    stage: StageContext, observer: Observer | None, layer: int | None, recorded: programs.Recorded
) -> None:
    if observer:
        observer.receive(layer, jax.tree.map(stage.fetch_rows, recorded))
