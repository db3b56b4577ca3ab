"""Sums a layer's routed experts with one of them in memory at a time."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
from jaxtyping import Array

from hla_jax.engine.buckets import fitting, token_buckets
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.executor import LayerGroup
from hla_jax.layers.programs import LayersProgram

SUM_EXPERTS = "sum experts"


class WeightReader(Protocol):
    """Reads a layer's leaves from the disk: all but the routed experts, or one expert. The rest are None."""

    def layer(self, index: int) -> list[Array | None]: ...

    def expert(self, index: int, expert: int) -> list[Array | None]: ...


class ExpertStreamer:
    def __init__(self, reader: WeightReader) -> None:
        self.reader, self.experts_streamed = reader, 0

    def sum_experts(self, group: LayerGroup, tokens: int, *arrays: Array) -> np.ndarray:
        """Computes `routed_mlp` for the first `tokens` rows of its `arrays`: inputs, ids and weights."""
        x, ids, weights = map(np.asarray, arrays)
        total, experts = np.zeros(x.shape, np.float32), np.unique(ids[:tokens]).tolist()
        one_expert = group.program.stage.programs.jit(_one_expert, static=1)
        with ThreadPoolExecutor(1) as ahead:
            reads = (ahead.submit(self.reader.expert, group.layers.start, expert) for expert in experts)
            coming = next(reads, None)
            for expert in experts:
                assert coming
                leaves, coming = coming.result(), next(reads, None)
                is_picked = ids[:tokens] == expert  # a hook may pick an expert twice
                rows = np.flatnonzero(is_picked.any(axis=1))
                padded = np.resize(rows, fitting(token_buckets(len(x)), len(rows)))
                own = weights[padded].sum(axis=1, keepdims=True, where=is_picked[padded])
                out = one_expert(group.program, leaves, np.int32(len(rows)), x[padded], own)
                total[rows] += np.asarray(out)[: len(rows)]
                self.experts_streamed += 1
        return total


def _one_expert(program: LayersProgram, leaves: Any, rows: Array, x: Array, weights: Array) -> Array:
    (layer,), batch = program.modules([leaves]), ForwardBatch.of_rows(rows, program.stage.backend, x.dtype)
    return layer.feed_forward.experts(x, np.zeros(weights.shape, np.int32), weights, batch)
