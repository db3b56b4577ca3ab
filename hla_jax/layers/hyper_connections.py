"""Hyper-connections: a residual stream of several running sums, float32 `[tokens, streams, width]`."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from hla_jax.config import HyperConnections
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.rounding import narrow_sigmoid, ordered_sum
from hla_jax.layers.stream import ResidualStream
from hla_jax.layers.weights import operand, weight
from pallas_kernels.arithmetic import rounded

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

    def tokens_first(self, sums: Streams) -> Streams:
        return sums

    def read(self, stream: ResidualStream, batch: ForwardBatch) -> tuple[Float[Array, "tokens width"], None]:
        mean = ordered_sum(stream.sums, 1)[:, 0] / self.streams
        return batch.rms_norm(mean, self.gain, self.eps, dtype=batch.dtype), None


class HyperPort(nnx.Module):
    """Reads a mix of the streams, and writes to each. The mixing weights depend on the token."""

    def __init__(self, config: HyperConnections, width: int, eps: float) -> None:
        self.config, self.eps = config, eps
        shares = ((2 + config.streams) * config.streams, None)
        self.mixing = weight(shares, (config.streams * width, "embed"))
        self.mixing_bias, self.mixing_scales = weight(shares), weight((3, None))
        self.gain = weight((width, "embed"))

    def read(
        self, stream: ResidualStream, batch: ForwardBatch
    ) -> tuple[Float[Array, "tokens width"], Mixing]:
        tokens, count, _ = stream.sums.shape
        normalised = batch.rms_norm(stream.sums.reshape(tokens, -1), None, self.eps)
        scales = operand(self.mixing_scales)[jnp.array([0] * count + [1] * count + [2] * count**2)]
        logits = rounded(batch.linear(normalised, self.mixing) * scales) + operand(self.mixing_bias)
        reads, writes, mixes = jnp.split(logits, [count, 2 * count], axis=1)
        x = ordered_sum((narrow_sigmoid(reads) + self.config.eps)[..., None] * stream.sums, 1)[:, 0]
        mixing = Mixing(2 * narrow_sigmoid(writes), self._doubly_stochastic(mixes.reshape(-1, count, count)))
        return batch.rms_norm(x, self.gain, self.eps, dtype=batch.dtype), mixing

    def _doubly_stochastic(self, logits: Float[Array, "tokens old new"]) -> Float[Array, "tokens old new"]:
        def balanced(matrix: Array, axis: int) -> Array:
            return matrix / (ordered_sum(matrix, axis) + self.config.eps)

        shares = jnp.exp(logits - lax.stop_gradient(logits.max(axis=2, keepdims=True)))
        first = balanced(rounded(shares / ordered_sum(shares, 2)) + self.config.eps, 1)
        return lax.fori_loop(
            1, self.config.iterations, lambda _, matrix: balanced(balanced(matrix, 2), 1), first
        )

    def write(
        self, stream: ResidualStream, out: Float[Array, "tokens width"], mixing: Mixing, batch: ForwardBatch
    ) -> ResidualStream:
        new = rounded(mixing.output[..., None] * out[:, None])
        for old in range(self.config.streams):
            new += rounded(mixing.streams[:, old, :, None] * stream.sums[:, old, None])
        return ResidualStream(new, stream.depth + 1)

    def running_sum(self, stream: ResidualStream) -> Streams:
        return stream.sums

    def with_running_sum(self, stream: ResidualStream, hidden: Streams) -> ResidualStream:
        return stream._replace(sums=hidden)
