"""Ports: how a sublayer reads its normalised input from the residual stream, and adds its output to it."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from hla_jax.config import AttentionResiduals, HyperConnections, ModelConfig
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.hyper_connections import HyperEnds, HyperPort
from hla_jax.layers.stream import ResidualStream
from hla_jax.layers.weights import operand, weight
from pallas_kernels.residual.reference import mix

Depth = Array | int
Hidden = Float[Array, "tokens width"]


class PlainPort(nnx.Module):
    """A pre-norm residual connection: `x = RMSNorm(p)`, and then `p += out`."""

    def __init__(self, width: int, eps: float, gain_offset: float = 0.0) -> None:
        self.eps, self.gain_offset = eps, gain_offset
        self.gain = weight((width, "embed"))

    def read(self, stream: ResidualStream, batch: ForwardBatch) -> tuple[Hidden, None]:
        """Returns the sublayer's input. Hyper-connections also return the mixing weights for `write`."""
        return batch.rms_norm(stream.sums[0], self.gain, self.eps, self.gain_offset, batch.dtype), None

    def write(self, stream: ResidualStream, out: Hidden, mixing: None, batch: ForwardBatch) -> ResidualStream:
        depth = stream.depth + 1
        return ResidualStream(batch.add_to_sum(stream.sums, self.running_index(depth), out), depth)

    def running_sum(self, stream: ResidualStream) -> Hidden:
        return stream.sums[self.running_index(stream.depth)]

    def with_running_sum(self, stream: ResidualStream, hidden: Hidden) -> ResidualStream:
        index = self.running_index(stream.depth)
        return stream._replace(sums=lax.dynamic_update_index_in_dim(stream.sums, hidden, index, axis=0))

    def running_index(self, depth: Depth) -> Depth:
        """Says which of the stream's sums the last of `depth` sublayers added to."""
        return 0

    def start(self, embedded: Hidden, total_depth: int) -> Float[Array, "sums tokens width"]:
        return jnp.pad(embedded[None], [(0, int(self.running_index(total_depth))), (0, 0), (0, 0)])

    def tokens_first(self, sums: Array) -> Array:
        """Swaps the axes of tokens and sums, so it is its own inverse."""
        return sums.swapaxes(0, 1)


class AttentionPort(PlainPort):
    """Attention residuals. The stream has the finished blocks' sums, then the running sum, then zeros."""

    def __init__(self, width: int, eps: float, block_layers: int) -> None:
        super().__init__(width, eps)
        self.block_depth = 2 * block_layers
        self.score_gain, self.score_weight = weight((width, "embed")), weight((width, "embed"))

    def read(self, stream: ResidualStream, batch: ForwardBatch) -> tuple[Hidden, None]:
        # x = RMSNorm(sum over j of softmax(res_proj RMSNorm(v_j; res_norm)) v_j)
        count, weights = self.running_index(stream.depth) + 1, (self.score_gain, self.score_weight, self.gain)
        return batch.mix_norm(stream.sums, count, weights, self.eps), None

    def mix(self, stream: ResidualStream) -> Hidden:
        """Returns the weighted average of the sums, which `read` normalises. Some block drafts read it."""
        count = self.running_index(stream.depth) + 1
        return mix(stream.sums, count, operand(self.score_gain), operand(self.score_weight), self.eps)

    def running_index(self, depth: Depth) -> Depth:
        # A block's first sublayer starts a new sum, which leaves the finished one in the bank.
        return (depth + self.block_depth - 1) // self.block_depth


def port(config: ModelConfig) -> Any:
    """Builds the port of one sublayer."""
    if isinstance(config.residuals, HyperConnections):
        return HyperPort(config.residuals, config.width, config.eps)
    if isinstance(config.residuals, AttentionResiduals):
        return AttentionPort(config.width, config.eps, config.residuals.block_layers)
    return PlainPort(config.width, config.eps, config.residuals.gain_offset)


def output_port(config: ModelConfig) -> PlainPort | HyperEnds:
    """Builds the port that starts the stream, and that gives the head its input."""
    if isinstance(config.residuals, HyperConnections):
        return HyperEnds(config.residuals, config.width, config.eps)
    return port(config)
