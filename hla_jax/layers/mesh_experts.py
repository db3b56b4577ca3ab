"""Routed experts as one device of a mesh sees them. They are spread over all the devices of a stage."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.layers.experts import sum_of_experts
from hla_jax.layers.weights import Weight, format_of
from sharding import LOGICAL_AXES, collectives, experts
from sharding.rules import RANK_AXES
from sharding.sequence_shard import SequenceShard

_BATCH, _TOKENS, _HEADS, _EXPERTS = (LOGICAL_AXES[name] for name in ("batch", "tokens", "heads", "experts"))


def routed_mlp(
    shard: SequenceShard,
    x: Float[Array, "tokens inner"],
    stacks: tuple[Weight, Weight, Weight],
    ids: Int[Array, "tokens active"],
    weights: Float[Array, "tokens active"],
    activation: pk.Activation,
    backend: str,
) -> Float[Array, "tokens inner"]:
    """Computes `ForwardBatch.routed_mlp` for the tokens of `shard`."""
    each, used = format_of(stacks[0]).shape[0], shard.boundaries[-1]

    def own(x: Array, ids: Array, weights: Array, rows: Array | None = None) -> Array:
        options: Any = {"activation": activation, "rows": rows, "backend": backend}
        return sum_of_experts(x, stacks, ids, weights, **options)

    copies = collectives.without(RANK_AXES, shard.axes)  # the devices that have the same tokens
    if collectives.size(_EXPERTS) == 1 or not (shard.axes or collectives.size(_BATCH) > 1):
        out = own(x, experts.local_experts(ids, each, collectives.index(_EXPERTS)), weights, used)
        return collectives.all_reduce(out.astype(jnp.float32), _HEADS, _TOKENS)
    tokens, count = len(x), collectives.size(copies)
    x, ids, weights = (
        collectives.local_shard(collectives.padded(a, count), copies) for a in (x, ids, weights)
    )
    used -= collectives.index(copies) * len(x)
    out = experts.dispatch_and_combine(own, x, ids, weights, used, each, _EXPERTS)
    return collectives.all_gather(out.astype(x.dtype), copies)[:tokens].astype(jnp.float32)


def device_loads(
    shard: SequenceShard, ids: Int[Array, "tokens active"], total_experts: int
) -> Int[Array, " devices"]:
    """Counts the pairs of a token and an expert that the tokens of `shard` give each device."""
    devices = collectives.size(_EXPERTS)
    return experts.device_loads(ids, shard.boundaries[-1], -(-total_experts // devices), devices)
