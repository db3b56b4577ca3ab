"""The jitted programs of a forward pass: the embedding, groups of layers, the final norm and the head.

Equal layers share a program, so compile time follows the kinds of layer and not their number. Modules go
in as a static structure and flat leaves, which costs far less on each call than `nnx.jit`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

import pallas_kernels as pk
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.drafted_rows import DeferredState, DraftedRows, Replay
from hla_jax.layers.hook_calls import HostHooks
from hla_jax.layers.hooks import Patch, Recorder
from hla_jax.layers.host_calls import CutProgram
from hla_jax.layers.layer import run_layers
from hla_jax.layers.mesh_batch import MeshBatch
from hla_jax.layers.mesh_experts import ExpertCopies
from hla_jax.layers.mixer import Cache
from hla_jax.layers.remat import rematerialised
from hla_jax.layers.stage import BY_RANK, PER_DEVICE, REPLICATED, StageContext
from hla_jax.layers.stream import ResidualStream
from pallas_kernels.residual import finite_rows
from sharding import LOGICAL_AXES, collectives

Leaves = Sequence[Any]
Recorded = dict[str, Array]
"""Values by the names of their hook points."""

BAD_IMAGE, BAD_EMBEDDING, ALL_FINITE = -2, -1, 2**30  # values of `first_bad` that are no layer's number
# Selection and routing turn NaN into ordinary ids, so their inputs are checked too.
_MUST_BE_FINITE = "index_queries", "index_keys", "index_weights", "expert_scores", "hidden"


class LayerRecord(NamedTuple):
    """What speculative decoding needs of a layer after the step."""

    taps: Recorded
    """The values at the hook points that the draft reads."""
    replays: tuple[Replay, ...]

    def with_weights(self, of_layer: Leaves) -> "LayerRecord":
        return self._replace(replays=tuple(each.with_weights(of_layer) for each in self.replays))


class Carry(NamedTuple):
    """What passes from one program to the next."""

    sums: Float[Array, "..."]
    """The residual stream."""
    first_bad: Int[Array, " tokens"]
    """For each token, the first layer in which it was not finite."""
    shared_selection: Int[Array, "tokens top_k"] | None = None
    expert_load: Int[Array, "layers places"] | None = None
    """On a mesh, counters that the engine lends: the tokens that each of a device's experts has computed."""
    records: tuple[LayerRecord, ...] = ()
    """One for each layer of the last program. The executor takes them out before the next."""


class ImageFeatures(NamedTuple):
    """What replaces the embeddings of the tokens that belong to images."""

    rows: Float[Array, "tokens width"]
    is_image: Bool[Array, " tokens"]


class StepOutput(NamedTuple):
    hidden: Float[Array, "tokens width"]
    """The input of the head."""
    first_bad: Int[Array, " tokens"]


def embed(
    stage: StageContext,
    port_structure: Any,
    table_structure: Any,
    depth: int,
    record: frozenset[str],
    table: Leaves,
    ids: Int[Array, " tokens"],
    sequences: pk.Sequences,
    features: ImageFeatures | None = None,
    patch: Patch | None = None,
) -> tuple[Carry, pk.Sequences, Recorded]:
    """Starts the residual stream. Returning `sequences` puts them on the device once for all layers."""
    port = jax.tree.unflatten(port_structure, [None] * port_structure.num_leaves)

    def on_device(table: Leaves, inputs: Any, patch: Patch | None) -> tuple[Carry, Recorded]:
        (ids, sequences, features), hooks = inputs, Recorder(patch)
        batch = stage.batch(sequences, stage.own_rows(len(ids)))
        rows = batch.embed(jax.tree.unflatten(table_structure, table), batch.own_tokens(ids))
        source = jnp.full(len(rows), BAD_EMBEDDING)
        if features is not None:
            is_image = batch.own_tokens(features.is_image)
            rows = jnp.where(is_image[:, None], batch.own_tokens(features.rows), rows)
            source = jnp.where(is_image, BAD_IMAGE, source)
        first_bad = jnp.where(_finite_rows(batch, [rows]), ALL_FINITE, source).astype(jnp.int32)
        sums = port.start(hooks("embedded", rows), depth)
        sums = port.tokens_first(hooks("stream", port.tokens_first(sums))) if patch else sums
        return Carry(sums, first_bad), _wanted(hooks, record)

    in_specs = stage.weight_specs(jax.tree.unflatten(table_structure, table)), BY_RANK, PER_DEVICE
    carry, recorded = stage.shard_map(on_device, in_specs, PER_DEVICE)(
        table, (ids, sequences, features), patch
    )
    return carry, sequences, recorded


def embeddings(
    stage: StageContext, structure: Any, table: Leaves, ids: Int[Array, " tokens"], sequences: pk.Sequences
) -> Float[Array, "tokens width"]:
    """Looks up embeddings as `embed` does, but gives all of a rank's to each of its devices."""

    def on_device(table: Leaves, ids: Array, sequences: pk.Sequences) -> Array:
        batch = stage.batch(sequences, stage.own_rows(len(ids)))
        return batch.all_tokens(batch.embed(jax.tree.unflatten(structure, table), batch.own_tokens(ids)))

    in_specs = stage.weight_specs(jax.tree.unflatten(structure, table)), BY_RANK, BY_RANK
    return stage.shard_map(on_device, in_specs, BY_RANK)(table, ids, sequences)


def tower(
    stage: StageContext, structure: Any, weights: Leaves, pixels: Array, grid: Int[Array, "3"]
) -> Float[Array, "tokens width"]:
    """Runs the whole vision tower on one image, on every device."""

    def on_device(weights: Leaves, pixels: Array, grid: Array) -> Array:
        batch = ForwardBatch.of_rows(grid.prod(), stage.backend, stage.dtype)
        return jax.tree.unflatten(structure, weights)(pixels, grid, batch)

    return stage.shard_map(on_device, REPLICATED, REPLICATED)(weights, pixels, grid)


class LayerArguments(NamedTuple):
    weights: list[Leaves]
    caches: list[Cache]
    carry: Carry
    sequences: pk.Sequences
    first_layer: Int[Array, ""]
    patch: Patch | None = None
    copies: list[ExpertCopies | None] | None = None
    """Each layer's redundant experts."""
    drafted: DraftedRows | None = None


LayerResults = tuple[Carry, list[Cache], Recorded]
BatchWrapper = Callable[[ForwardBatch], ForwardBatch]
_DONATED = LayerArguments._make(name in ("caches", "carry") for name in LayerArguments._fields)


@dataclasses.dataclass(frozen=True)
class LayersProgram:
    """Runs consecutive layers of these structures. Only a program of one layer can have hooks."""

    stage: StageContext
    structures: tuple[Any, ...]
    record: frozenset[str] = frozenset()
    scratch: CacheSpec | None = None
    """If given, the layers start from an empty cache of this size, which is not returned."""
    hooked: frozenset[str] = frozenset()
    """The points at which a user's hooks run. A program that has any must be `cut`."""
    remat: bool = False
    taps: tuple[frozenset[str], ...] = ()
    """The points that a draft reads in each layer. It is empty if there are none in any."""

    def jitted(self) -> Callable[..., LayerResults]:
        return self.stage.programs.get(LayersProgram._jitted, self)

    def _jitted(self) -> Callable[..., LayerResults]:
        """With a cache, it consumes the cache and the carry. Without one, it can be differentiated."""

        def layers(*given: Any) -> LayerResults:
            arguments = self.with_scratch(LayerArguments(*given))
            carry, caches, recorded = self.stage.shard_map(self.on_device, *self.specs(arguments))(arguments)
            return carry, [None] * len(caches) if self.scratch else caches, recorded

        run = rematerialised(layers) if self.remat else layers
        return jax.jit(run, donate_argnums=() if self.scratch else (1, 2))

    def with_scratch(self, arguments: LayerArguments) -> LayerArguments:
        if not self.scratch:
            return arguments
        spec = self.stage.cache_spec(self.scratch)
        empty = [layer.mixer.describe_cache(spec) for layer in self.modules(arguments.weights)]
        return arguments._replace(caches=jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), empty))

    def cut(self, arguments: LayerArguments, wrap: BatchWrapper | None = None) -> CutProgram:
        """Returns the program in pieces, between which the host answers its hooks and its `wrap`ped batch."""
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        return self.stage.programs.get(LayersProgram._cut, self, structure, shapes, wrap)

    def _cut(self, structure: Any, shapes: tuple[Any, ...], wrap: BatchWrapper | None) -> CutProgram:
        arguments = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*shape) for shape in shapes])
        on_device, donated = functools.partial(self.on_device, wrap=wrap), None if self.scratch else _DONATED
        transform = [rematerialised] * self.remat
        return CutProgram(self.stage, on_device, self.specs(arguments), arguments, donated, *transform)

    def on_device(self, arguments: LayerArguments, wrap: BatchWrapper | None = None) -> LayerResults:
        weights, caches, carry, sequences, first_layer, patch, copies, drafted = arguments
        layers, batch = self.modules(weights), self.stage.batch(sequences, len(carry.first_bad))
        batch = wrap(batch) if wrap else batch
        batch.shared_selection = carry.shared_selection
        batch.deferred = deferred = drafted and DeferredState(drafted, batch.backend)
        taps = self.taps or [frozenset[str]()] * len(layers)
        recorders, records = [HostHooks(self.hooked, batch, patch, own) for own in taps], []
        stream, caches = ResidualStream(carry.sums, 2 * first_layer), list(caches)
        first_bad, load = carry.first_bad, carry.expert_load
        for at, (layer, recorder) in enumerate(zip(layers, recorders, strict=True)):
            own = copies[at] if copies else None
            experts = self.stage.experts(own, layer.feed_forward.stacks if own else None)
            if isinstance(batch, MeshBatch):
                batch.experts = experts
            stream, (caches[at],) = run_layers([layer], stream, [caches[at]], batch, [recorder])
            finite = _finite_rows(
                batch, [recorder.used[name] for name in _MUST_BE_FINITE if name in recorder.used]
            )
            first_bad = jnp.where(finite, first_bad, jnp.minimum(first_bad, first_layer + at))
            if load is not None and experts.load is not None:
                load = load.at[first_layer + at, : len(experts.load)].add(experts.load)
            if deferred or self.taps:
                replays = deferred.take_replays(caches[at], weights[at]) if deferred else ()
                records.append(LayerRecord(recorder.taps(), replays))
        return (
            Carry(stream.sums, first_bad, batch.shared_selection, load, tuple(records)),
            caches,
            _wanted(recorders[0], self.record),
        )

    def modules(self, weights: list[Leaves]) -> list[Any]:
        return list(map(jax.tree.unflatten, self.structures, weights))

    def specs(self, arguments: LayerArguments) -> tuple[Any, Any]:
        """Returns the `in_specs` and `out_specs` of `on_device`."""
        if not self.stage.mesh:
            return (REPLICATED,), REPLICATED
        layers = self.modules(arguments.weights)
        spec = self.stage.cache_spec(CacheSpec(1, 1, 1, self.stage.dtype))
        splits = [
            x.sharding.spec for layer in layers for x in jax.tree.leaves(layer.mixer.describe_cache(spec))
        ]
        caches = jax.tree.unflatten(jax.tree.structure(arguments.caches), splits)
        weights = list(map(self.stage.weight_specs, layers))
        copies = arguments.copies and [
            each and ExpertCopies(PER_DEVICE, REPLICATED) for each in arguments.copies
        ]
        others = (PER_DEVICE, BY_RANK, REPLICATED, PER_DEVICE, copies, BY_RANK)
        return (LayerArguments._make((weights, caches, *others)),), (PER_DEVICE, caches, PER_DEVICE)


def final_norm(
    stage: StageContext, structure: Any, depth: int, port: Leaves, carry: Carry, sequences: pk.Sequences
) -> StepOutput:
    def on_device(port: Leaves, carry: Carry, sequences: pk.Sequences) -> StepOutput:
        batch = stage.batch(sequences, len(carry.first_bad))
        hidden, _ = jax.tree.unflatten(structure, port).read(ResidualStream(carry.sums, depth), batch)
        return StepOutput(batch.all_tokens(hidden), batch.all_tokens(carry.first_bad))

    in_specs = stage.weight_specs(jax.tree.unflatten(structure, port)), PER_DEVICE, BY_RANK
    return stage.shard_map(on_device, in_specs, BY_RANK)(port, carry, sequences)


def lm_head(
    stage: StageContext,
    structure: Any,
    matrix: Leaves,
    hidden: Array,
    rows: Int[Array, " rows"] | None,
    used: Array,
) -> Float[Array, "rows vocab"]:
    """Computes the logits of these `rows` of `hidden`, or of all. The stage must not split tokens."""
    by_rank = rows is None and len(hidden) % stage.ranks == 0
    spec = BY_RANK if by_rank else REPLICATED

    def on_device(matrix: Leaves, hidden: Array, used: Array) -> Array:
        if by_rank and stage.ranks > 1:
            used = jnp.clip(used - collectives.index(LOGICAL_AXES["batch"]) * len(hidden), 0, len(hidden))
        batch = stage.batch(ForwardBatch.of_rows(used, stage.backend, stage.dtype).sequences, len(hidden))
        return batch.linear(hidden, jax.tree.unflatten(structure, matrix), jnp.float32)

    in_specs = stage.weight_specs(jax.tree.unflatten(structure, matrix)), spec, REPLICATED
    return stage.shard_map(on_device, in_specs, spec)(matrix, hidden if rows is None else hidden[rows], used)


def asynchronous_lm_head(
    stage: StageContext, structure: Any, matrix: Leaves, hidden: Array, rows: Int[Array, "1"], used: Array
) -> Float[Array, "1 vocab"]:
    """Does what `lm_head` does, but on one of XLA's threads, so that the host can queue the next step.

    On a CPU, the caller itself runs a program of under 1,000 operations, and a kernel counts as none.
    """
    recounted = jnp.sum(jnp.arange(1024) < used, dtype=used.dtype)
    return lm_head(stage, structure, matrix, hidden, rows, recounted)


_STATIC_ARGUMENTS: dict[Callable[..., Any], int] = {
    embed: 5,
    embeddings: 2,
    tower: 2,
    final_norm: 3,
    lm_head: 2,
    asynchronous_lm_head: 2,
}


def jitted(stage: StageContext, program: Callable[..., Any]) -> Any:
    """Returns the model's jitted form of one of the functions above."""
    return stage.programs.jit(program, _STATIC_ARGUMENTS[program])


def _wanted(recorder: Recorder, names: frozenset[str]) -> Recorded:
    return {name: value for name, value in recorder.computed.items() if name in names}


def _finite_rows(batch: ForwardBatch, arrays: Sequence[Float[Array, "tokens ..."]]) -> Bool[Array, " tokens"]:
    return jnp.all(jnp.stack([finite_rows(x, backend=batch.backend) for x in arrays]), axis=0)
