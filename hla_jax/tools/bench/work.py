"""Counts the FLOPs and memory traffic that a model's definition requires."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hla_jax.layers.mixer import cost_of
from hla_jax.layers.model import Model
from hla_jax.layers.weights import metadata, named_weights, operand
from pallas_kernels.matmul.int8_inputs import rounds_inputs


def _weights_per_token(model: Model, experts: Mapping[int, float] = {}) -> Iterator[tuple[str, Any, float]]:
    """Yields each text weight's path and operand, and the share of it that one token uses.

    `experts` replaces the count of a layer's routed experts that are used.
    """
    for path, weight in named_weights(model, whole=True):
        share = 1.0
        if path.startswith("vision."):
            continue
        if path == "embedding" and not model.config.tied_head:
            share = 1 / model.config.vocab_size
        elif metadata(weight)["logical_axes"][0] == "experts":
            moe = model.layers[layer := int(path.split(".")[1])].feed_forward.config
            share = experts.get(layer, moe.active) / moe.experts
        yield path, operand(weight), share


def prefill_operations(model: Model, tokens: int) -> dict[str, float]:
    """Counts a prefill's FLOPs, two per multiply-add, by their type. Only the last token needs the head."""
    counts: Any = Counter()
    for path, weight, share in _weights_per_token(model):
        uses = share * (tokens if path.startswith("layers") else 1)
        counts["int8" if rounds_inputs(weight) else model.dtype] += 2 * uses * math.prod(weight.shape)
    for layer in model.config.layers:
        work = cost_of(layer.mixer).per_token(np.arange(1, tokens + 1))
        counts[model.dtype] += 2 * float(np.sum(work.mixing + work.scoring))
    return dict(counts)


def weight_bytes(model: Model, experts: Mapping[int, float] = {}) -> float:
    """Counts the bytes of weights that a step reads, if these layers route to so many distinct experts."""
    return sum(
        share * sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(weight))
        for _, weight, share in _weights_per_token(model, experts)
    )


def decode_bytes(model: Model, context: int) -> float:
    """Counts the bytes that one step reads. Recurrent state is float32."""
    total = weight_bytes(model)
    for layer in model.config.layers:
        work, state = (cost_of(layer.mixer).per_token(np.array(rows)) for rows in (context, 0))
        total += 4 * state.read + jnp.dtype(model.dtype).itemsize * (work.read + work.scanned - state.read)
    return float(total)
