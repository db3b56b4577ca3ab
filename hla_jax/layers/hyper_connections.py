"""Hyper-connections: a residual stream of several running sums, float32 `[tokens, streams, width]`."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

import pallas_kernels as pk
from hla_jax.config import HyperConnections
from hla_jax.layers.rounding import narrow_sigmoid, ordered_sum, rounded
from hla_jax.layers.step import Step
from hla_jax.layers.weights import stored, weight

Streams = Float[Array, "tokens streams width"]


class Mixing(NamedTuple):
    """How a sublayer's output, and the old streams, go into each new stream."""

    output: Float[Array, "tokens streams"]
    streams: Float[Array, "tokens old new"]


class HyperEnds(nnx.Module):
    """Every stream starts as the embedding, and the head reads their mean."""

    def __init__(self, config: HyperConnections, width: int, eps: float) -> None:
        self.streams, self.eps = config.streams, eps
        self.gain = weight((width, "embed"))

    def start(self, embedded: Float[Array, "tokens width"], total_depth: int) -> Streams:
        return jnp.repeat(embedded[:, None], self.streams, axis=1)

    def by_token(self, stream: Streams) -> Streams:
        return stream

    def read(self, stream: Streams, depth: Any, step: Step) -> Float[Array, "tokens width"]:
        return step.norm(ordered_sum(stream, 1)[:, 0] / self.streams, self.gain, self.eps).astype(step.dtype)


class HyperPort(nnx.Module):
    def __init__(self, config: HyperConnections, width: int, eps: float) -> None:
        self.config, self.eps = config, eps
        shares = ((2 + config.streams) * config.streams, None)
        self.mixing = weight(shares, (config.streams * width, "embed"))
        self.mixing_bias, self.mixing_scales = weight(shares), weight((3, None))
        self.gain = weight((width, "embed"))

    def enter(self, stream: Streams, depth: Any, step: Step) -> tuple[Float[Array, "tokens width"], Mixing]:
        tokens, count, _ = stream.shape
        flat = stream.reshape(tokens, -1)
        normalised = pk.norm(flat, jnp.ones(flat.shape[1], jnp.float32), eps=self.eps, **step.options)
        scales = stored(self.mixing_scales)[jnp.array([0] * count + [1] * count + [2] * count**2)]
        logits = rounded(step.project(normalised, self.mixing) * scales) + stored(self.mixing_bias)
        reads, writes, mixes = jnp.split(logits, [count, 2 * count], axis=1)
        x = ordered_sum((narrow_sigmoid(reads) + self.config.eps)[..., None] * stream, 1)[:, 0]
        mixing = Mixing(2 * narrow_sigmoid(writes), self._doubly_stochastic(mixes.reshape(-1, count, count)))
        return step.norm(x, self.gain, self.eps).astype(step.dtype), mixing

    def _doubly_stochastic(self, logits: Float[Array, "tokens old new"]) -> Float[Array, "tokens old new"]:
        def balanced(matrix: Array, axis: int) -> Array:
            return matrix / (ordered_sum(matrix, axis) + self.config.eps)

        shares = jnp.exp(logits - lax.stop_gradient(logits.max(axis=2, keepdims=True)))
        first = balanced(rounded(shares / ordered_sum(shares, 2)) + self.config.eps, 1)
        return lax.fori_loop(
            1, self.config.iterations, lambda _, matrix: balanced(balanced(matrix, 2), 1), first
        )

    def add(
        self, stream: Streams, out: Float[Array, "tokens width"], depth: Any, mixing: Mixing
    ) -> tuple[Streams, Streams]:
        new = rounded(mixing.output[..., None] * out[:, None])
        for old in range(self.config.streams):
            new += rounded(mixing.streams[:, old, :, None] * stream[:, old, None])
        return new, new

    def with_sum(self, stream: Streams, running: Streams, depth: Any) -> Streams:
        return running

    def by_token(self, stream: Streams) -> Streams:
        return stream
