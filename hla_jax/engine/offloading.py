"""Runs layers whose KV cache or weights are not all on the device. The layers' own code is unchanged."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

import pallas_kernels as pk
from hla_jax.cache.size import HotRows
from hla_jax.engine.host_calls import CutProgram, host_call
from hla_jax.engine.paging import AttendOverTiers, HostBatchMetadata, Pager
from hla_jax.engine.storage import Storage
from hla_jax.engine.streaming import SUM_EXPERTS, ExpertStreamer
from hla_jax.layers.batch import ForwardBatch, padded_to_pool
from hla_jax.layers.executor import LayerGroup
from hla_jax.layers.mesh_batch import MeshBatch
from hla_jax.layers.programs import LayerArguments, LayerResults, LayersProgram
from hla_jax.layers.weights import format_of
from pallas_kernels.pages import as_stored

_DONATED = LayerArguments._make((False, True, True, False, False, False))  # the caches and the carry


class _OffloadingBatch(ForwardBatch):
    """Asks the host for attention over tiers, and for the sum of experts that are on the disk."""

    def paged_attention(
        self, q: Array, rows: Array, pool: Any, selected: Array | None = None, **options: Any
    ) -> tuple[Array, Any]:
        if not isinstance(pool, HotRows):
            return super().paged_attention(q, rows, pool, selected=selected, **options)
        request = AttendOverTiers(options["scale"], options["values"])
        rows = self.all_heads(rows) if pool.split_by_head else rows
        rows = as_stored(padded_to_pool(rows, pool), pool.pool.dtype)
        result = jax.ShapeDtypeStruct((*q.shape[:2], request.values[1] - request.values[0]), jnp.float32)
        out = host_call(request, result, q, rows, *([] if selected is None else [selected]))
        return out.astype(q.dtype), pool

    def routed_mlp(
        self, x: Array, stacks: Any, ids: Array, weights: Array, activation: pk.Activation
    ) -> Array:
        if format_of(stacks[0]).variables[0].get_value() is not None:
            return super().routed_mlp(x, stacks, ids, weights, activation)
        return host_call(SUM_EXPERTS, jax.ShapeDtypeStruct(x.shape, jnp.float32), x, ids, weights)

    def _holds_all_rows(self, pool: Any) -> bool:
        return not isinstance(pool, HotRows) and super()._holds_all_rows(pool)


class _OffloadingMeshBatch(_OffloadingBatch, MeshBatch):
    pass


class Offloader:
    def __init__(self, storage: Storage, streamer: ExpertStreamer | None) -> None:
        self._storage, self._pager, self._streamer = storage, Pager(storage), streamer

    def dispatch(self, step: HostBatchMetadata, group: LayerGroup, arguments: LayerArguments) -> LayerResults:
        """Runs a group of one layer."""
        (layer,), stage, storage = group.layers, group.program.stage, self._storage
        if self._streamer:
            jax.block_until_ready(arguments.carry)  # or queued layers would each hold their weights
            arguments = arguments._replace(weights=[self._streamer.reader.layer(layer)])
        elif layer not in storage.tiered:
            return group.jitted(*arguments)

        def answer(request: Any, *arrays: Array) -> Any:
            if self._streamer and request == SUM_EXPERTS:
                return self._streamer.sum_experts(group, len(step.position), *arrays)
            return self._pager.attend(layer, stage, step, request, *arrays)

        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        program = stage.programs.get(_cut_program, group.program, structure, shapes)
        carry, (cache,), recorded = program(arguments, answer)
        return carry, [storage.with_hot_pool(layer, cache)], recorded


def _cut_program(program: LayersProgram, structure: Any, shapes: tuple[Any, ...]) -> CutProgram:
    def on_device(arguments: LayerArguments) -> LayerResults:
        batch = program.stage.batch(arguments.sequences, len(arguments.carry.first_bad))
        kind = _OffloadingMeshBatch if program.stage.mesh else _OffloadingBatch
        return program.on_device(arguments, kind(**vars(batch)))

    arguments = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*shape) for shape in shapes])
    return CutProgram(program.stage, on_device, program.specs(arguments), arguments, _DONATED)
