"""How sublayers read from the residual stream and add to it.

The stream is float32, `[sums, tokens, width]`. `depth` counts the sublayers before this one, and
is a value, so that equal layers share one executable.
"""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

import pallas_kernels as pk
from hla_jax.config import AttentionResiduals, ModelConfig
from hla_jax.layers.step import Step
from hla_jax.layers.weights import stored, weight

Stream = Float[Array, "sums tokens width"]
Depth = Array | int


class PlainPort(nnx.Module):
    """A sublayer's connection to a stream of one running sum."""

    def __init__(self, width: int, eps: float) -> None:
        self.eps = eps
        self.gain = weight((width, "embed"))

    def running(self, depth: Depth) -> Depth:
        """Which sum is being added to."""
        return 0

    def start(self, embedded: Float[Array, "tokens width"], total_depth: int) -> Stream:
        return jnp.pad(embedded[None], [(0, int(self.running(total_depth))), (0, 0), (0, 0)])

    def read(self, stream: Stream, depth: Depth, step: Step) -> Float[Array, "tokens width"]:
        return step.norm(stream[0], self.gain, self.eps).astype(step.dtype)

    def add(self, stream: Stream, out: Float[Array, "tokens width"], depth: Depth) -> tuple[Stream, Array]:
        """The new stream, and its running sum."""
        index = self.running(depth + 1)
        stream = lax.dynamic_update_index_in_dim(stream, stream[index] + out, index, axis=0)
        return stream, stream[index]


class AttentionPort(PlainPort):
    """Attention residuals: the finished blocks' sums come first, then the running sum, then zeros."""

    def __init__(self, width: int, eps: float, block_layers: int) -> None:
        super().__init__(width, eps)
        self.block_depth = 2 * block_layers
        self.score_gain, self.score_weight = weight((width, "embed")), weight((width, "embed"))

    def running(self, depth: Depth) -> Depth:
        return (depth + self.block_depth - 1) // self.block_depth

    def read(self, stream: Stream, depth: Depth, step: Step) -> Float[Array, "tokens width"]:
        score_gain, score_weight, gain = map(stored, (self.score_gain, self.score_weight, self.gain))
        count = self.running(depth) + 1
        mixed = pk.mix_norm(stream, count, score_gain, score_weight, gain, eps=self.eps, **step.options)
        return mixed.astype(step.dtype)


def port(config: ModelConfig) -> PlainPort:
    if isinstance(config.residuals, AttentionResiduals):
        return AttentionPort(config.width, config.eps, config.residuals.block_layers)
    return PlainPort(config.width, config.eps)
