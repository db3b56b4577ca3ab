"""Hyper-connections: a residual stream of several running sums, float32 `[tokens, streams, width]`."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hla_jax.config import HyperConnections
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.stream import ResidualStream
from hla_jax.layers.weights import weight
from pallas_kernels.arithmetic import ordered_sum
from pallas_kernels.hyper_connections import Mixing

Streams = Float[Array, "tokens streams width"]


class HyperEnds(nnx.Module):
    """Every stream starts as the embedding, and the head reads their mean."""

    def __init__(self, config: HyperConnections, width: int, eps: float) -> None:
        self.streams, self.eps = config.streams, eps
        self.gain = weight((width, "embed"))

    def start(self, embedded: Float[Array, "tokens width"], total_depth: int) -> Streams:
        return jnp.repeat(embedded[:, None], self.streams, axis=1)

    def tokens_first(self, sums: Streams) -> Streams:
        return sums

    def with_running_sum(self, stream: ResidualStream, hidden: Streams) -> ResidualStream:
        return stream._replace(sums=hidden)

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
        # logits = mixing RMSNorm(all streams);  x = RMSNorm(sum over j of sigmoid(read logit j) stream j)
        normalised = batch.rms_norm(stream.sums.reshape(len(stream.sums), -1), None, self.eps)
        logits = batch.linear(normalised, self.mixing)
        x, mixing = batch.read_streams(stream.sums, logits, self.mixing_scales, self.mixing_bias, self.config)
        return batch.rms_norm(x, self.gain, self.eps, dtype=batch.dtype), mixing

    def write(
        self, stream: ResidualStream, out: Float[Array, "tokens width"], mixing: Mixing, batch: ForwardBatch
    ) -> ResidualStream:
        # new stream = its share of out + the sum over the old streams of each one's share
        return ResidualStream(batch.write_streams(stream.sums, out, mixing), stream.depth + 1)

    def running_sum(self, stream: ResidualStream) -> Streams:
        return stream.sums

    def with_running_sum(self, stream: ResidualStream, hidden: Streams) -> ResidualStream:
        return stream._replace(sums=hidden)
