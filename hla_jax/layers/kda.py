"""The KDA mixer, of which Gated DeltaNet is a case."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

import pallas_kernels as pk
from hla_jax.config import KdaConfig
from hla_jax.layers.cache_size import CacheSize
from hla_jax.layers.step import Flow, Step
from hla_jax.layers.weights import stored, weight


class Kda(nnx.Module):
    def __init__(self, config: KdaConfig, width: int, eps: float) -> None:
        self.config, self.eps = config, eps
        embed, heads, rank = (width, "embed"), (config.heads, "heads"), (config.key_width, "rank")
        keys, values = (
            (config.key_heads * config.key_width, "heads"),
            (config.heads * config.value_width, "heads"),
        )
        self.query, self.key, self.value = weight(keys, embed), weight(keys, embed), weight(values, embed)
        self.taps = weight((config.taps, None), (config.key_heads, "heads"), (self._channels, None))
        if config.decay_per_head:
            self.decay = weight(heads, embed)
        else:
            self.decay_down = weight(rank, embed)
            self.decay_up = weight((config.heads * config.key_width, "heads"), rank)
        self.decay_bias = weight(heads, (1 if config.decay_per_head else config.key_width, None))
        self.log_rate, self.beta = weight(heads), weight(heads, embed)
        if config.full_rank_gate:
            self.gate = weight(values, embed)
        else:
            self.gate_down, self.gate_up = weight(rank, embed), weight(values, rank)
        self.gain = weight((config.value_width, None))
        self.output = weight(embed, values)

    @property
    def _channels(self) -> int:
        """Of the convolution, for each key head."""
        config = self.config
        return 2 * config.key_width + config.heads // config.key_heads * config.value_width

    def describe_cache(self, size: CacheSize) -> pk.KdaState:
        config = self.config
        recurrent = size.state((config.heads, "heads"), config.key_width, config.value_width)
        history = size.state(config.taps - 1, (config.key_heads, "heads"), self._channels)
        return pk.KdaState._make((recurrent, history))

    def project(
        self, x: Float[Array, "tokens width"], state: pk.KdaState, step: Step
    ) -> tuple[Flow, pk.KdaState]:
        config = self.config
        if config.full_rank_gate:
            gate = step.project(x, self.gate)
        else:
            gate = step.project(step.project(x, self.gate_down), self.gate_up)
        if config.decay_per_head:
            decay = step.project(x, self.decay, jnp.float32)
        else:
            decay = step.project(step.project(x, self.decay_down), self.decay_up, jnp.float32)
        q, k = (
            step.project(x, matrix).reshape(len(x), -1, config.key_width) for matrix in (self.query, self.key)
        )
        beta = step.project(x, self.beta, jnp.float32)
        v, decay, gate = (a.reshape(*beta.shape, -1) for a in (step.project(x, self.value), decay, gate))
        return {"projected": pk.KdaInputs(q, k, v, decay, beta, gate)}, state

    def attend(
        self, flow: Flow, state: pk.KdaState, step: Step
    ) -> tuple[Float[Array, "tokens width"], pk.KdaState]:
        out, state = step.gated_kda(
            flow["projected"],
            pk.KdaWeights(*map(stored, (self.taps, self.log_rate, self.decay_bias, self.gain))),
            state,
            lower_bound=self.config.lower_bound,
            silu_gate=self.config.silu_gate,
            eps=self.eps,
        )
        return step.project(out.reshape(len(out), -1), self.output, jnp.float32), state
