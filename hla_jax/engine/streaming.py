"""Computes steps with one layer's weights in memory at a time, and one routed expert's."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Array

import pallas_kernels as pk
from hla_jax.engine.runner import Run, Runner, token_buckets
from hla_jax.engine.storage import Storage
from hla_jax.layers.model import Model
from hla_jax.layers.step import Flow, Step


class WeightReader(Protocol):
    """Each gives a layer's leaves, with None for those that it leaves out."""

    def layer(self, index: int) -> list[Array | None]: ...

    def expert(self, index: int, expert: int) -> list[Array | None]: ...


class StreamingRunner(Runner):
    def __init__(
        self, model: Model, storage: Storage, step_tokens: int, image_cache_bytes: int, reader: WeightReader
    ) -> None:
        super().__init__(model, storage, step_tokens, image_cache_bytes, phases_per_run=1)
        self._reader = reader
        self._leaves: list[Array | None] = []

    def _weights(self, run: Run, flow: Flow, sequences: pk.Sequences) -> list[list[Any]]:
        """Before a layer's last phase, this also puts the routed experts' sum into the flow."""
        if run.starts_layer:
            jax.block_until_ready(self.storage.caches)  # or queued layers would each hold their weights
            self._leaves = []
            self._leaves = self._reader.layer(run.layers.start)
        if run.ends_layer and "expert_ids" in flow:
            flow["routed"] = self._routed(run.layers.start, flow, int(np.asarray(sequences.boundaries)[-1]))
        return self._layer_weights(run)

    def _layer_weights(self, run: Run) -> list[list[Any]]:
        return [self._leaves]

    def _routed(self, layer: int, flow: Flow, tokens: int) -> np.ndarray:
        static = self._layers[layer].structure, self.model.backend, self.model.dtype
        x = np.asarray(_inputs(*static, self._leaves, np.int32(tokens), flow["ffn_in"]))
        ids, shares = (np.asarray(flow[name])[:tokens] for name in ("expert_ids", "expert_weights"))
        total, experts = np.zeros(x.shape, np.float32), np.unique(ids).tolist()
        with ThreadPoolExecutor(1) as ahead:
            reads = (ahead.submit(self._reader.expert, layer, expert) for expert in experts)
            coming = next(reads, None)
            for expert in experts:
                assert coming
                leaves, coming = coming.result(), next(reads, None)
                rows, picks = np.nonzero(ids == expert)
                padded = np.resize(rows, next(size for size in token_buckets(len(x)) if size >= len(rows)))
                own = np.resize(shares[rows, picks], (len(padded), 1))
                out = _one_expert(*static, leaves, np.int32(len(rows)), x[padded], own)
                total[rows] += np.asarray(out)[: len(rows)]
                self.experts_streamed += 1
        return total.astype(x.dtype)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _inputs(structure: Any, backend: str, dtype: str, leaves: Any, rows: Array, x: Array) -> Array:
    moe = jax.tree.unflatten(structure, leaves).feed_forward
    return moe.expert_inputs(x, Step.of_rows(rows, backend, dtype))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _one_expert(
    structure: Any, backend: str, dtype: str, leaves: Any, rows: Array, x: Array, shares: Array
) -> Array:
    moe, ids = jax.tree.unflatten(structure, leaves).feed_forward, np.zeros(shares.shape, np.int32)
    return moe.routed(x, ids, shares, Step.of_rows(rows, backend, dtype))
