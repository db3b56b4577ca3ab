"""Runs layers whose KV cache or weights are not all on the device. The layers' own code is unchanged."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

import pallas_kernels as pk
from hla_jax.cache.size import HotRows
from hla_jax.engine.paging import AttendOverTiers, HostBatchMetadata, Pager
from hla_jax.engine.storage import Storage
from hla_jax.engine.streaming import SUM_EXPERTS, ExpertStreamer
from hla_jax.layers.batch import ForwardBatch, padded_to_pool
from hla_jax.layers.executor import Dispatch, LayerGroup
from hla_jax.layers.hook_runner import HookRunner
from hla_jax.layers.host_calls import host_call
from hla_jax.layers.mesh_batch import MeshBatch
from hla_jax.layers.programs import LayerArguments, LayerResults
from hla_jax.layers.weights import format_of
from pallas_kernels.pages import array_of, as_stored


class _OffloadingBatch(ForwardBatch):
    """Asks the host for attention over tiers, and for the sum of experts that are on the disk."""

    def paged_attention(
        self, q: Array, rows: Array, pool: Any, selected: Array | None = None, **options: Any
    ) -> tuple[Array, Any]:
        if not isinstance(pool, HotRows):
            return super().paged_attention(q, rows, pool, selected=selected, **options)
        request = AttendOverTiers(options["scale"], options["values"])
        rows = array_of(as_stored(padded_to_pool(rows, pool), pool.dtype))
        given = [self.all_tokens(x) for x in (rows, selected) if x is not None]
        return self._over_tiers(request, q, given).astype(q.dtype), pool

    def _over_tiers(self, request: AttendOverTiers, q: Array, given: list[Array]) -> Array:
        return host_call(request, request.results(*q.shape[:2]), q, *given)[0]

    def routed_mlp(
        self, x: Array, stacks: Any, ids: Array, weights: Array, activation: pk.Activation
    ) -> Array:
        if format_of(stacks[0]).variables[0].get_value() is not None:
            return super().routed_mlp(x, stacks, ids, weights, activation)
        return host_call(SUM_EXPERTS, [jax.ShapeDtypeStruct(x.shape, jnp.float32)], x, ids, weights)[0]

    def _holds_all_rows(self, pool: Any) -> bool:
        return not isinstance(pool, HotRows) and super()._holds_all_rows(pool)


class _OffloadingMeshBatch(_OffloadingBatch, MeshBatch):
    def _over_tiers(self, request: AttendOverTiers, q: Array, given: list[Array]) -> Array:
        q = self.pages.gathered_queries(q)
        return self.pages.merged(*host_call(request, request.results(*q.shape[:2]), q, *given))[0]


class Offloader:
    def __init__(self, storage: Storage, streamer: ExpertStreamer | None) -> None:
        self._storage, self._streamer = storage, streamer
        self._pager = Pager(
            storage.size.slots, bool(storage.tiers and storage.tiers.prefetch), storage.counts
        )

    def dispatcher(self, sequences: pk.Sequences, rows: int) -> Dispatch:
        """Returns what runs the layers of a step. Its `sequences` and `rows` are those of all ranks."""
        count = len(sequences.boundaries) - len(sequences.past)  # each rank has a further boundary
        ranks = zip(*(field.reshape(count, -1, *field.shape[1:]) for field in sequences), strict=True)
        return functools.partial(self.dispatch, [HostBatchMetadata(pk.Sequences._make(x)) for x in ranks])

    def dispatch(
        self,
        steps: list[HostBatchMetadata],
        group: LayerGroup,
        arguments: LayerArguments,
        hooks: HookRunner | None,
    ) -> LayerResults:
        """Runs a group of one layer."""
        (layer,), stage, storage = group.layers, group.program.stage, self._storage
        if self._streamer:
            jax.block_until_ready(arguments.carry)  # or queued layers would each hold their weights
            arguments = arguments._replace(weights=[self._streamer.reader.layer(layer)])
        elif layer not in storage.tiered:
            return group.run(arguments, hooks)

        def answer(request: Any, *arrays: Array) -> Any:
            if isinstance(request, AttendOverTiers):
                return self._pager.attend(layer, storage.tiered[layer], steps, request, *arrays)
            if self._streamer and request == SUM_EXPERTS:
                return [self._streamer.sum_experts(group, len(steps[0].position), *arrays)]
            assert hooks
            return hooks.answer(stage, group.number, request, *arrays)

        carry, caches, recorded = group.program.cut(arguments, _offloading)(arguments, answer)
        records = tuple(each.with_weights(*arguments.weights) for each in carry.records)  # the streamed ones
        return carry._replace(records=records), caches, recorded


def _offloading(batch: ForwardBatch) -> ForwardBatch:
    return (_OffloadingMeshBatch if isinstance(batch, MeshBatch) else _OffloadingBatch)(**vars(batch))
