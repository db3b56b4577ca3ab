"""The KDA mixer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

import pallas_kernels as pk
from hla_jax.config import KdaConfig
from hla_jax.layers.step import CacheSize, Flow, Step
from hla_jax.layers.weights import stored, weight


class Kda(nnx.Module):
    def __init__(self, config: KdaConfig, width: int, eps: float) -> None:
        self.config, self.eps = config, eps
        embed, wide = (width, "embed"), (config.heads * config.head_width, "heads")
        heads, channels, rank = (
            (config.heads, "heads"),
            (config.head_width, None),
            (config.head_width, "rank"),
        )
        self.query, self.key, self.value = (weight(wide, embed) for _ in range(3))
        self.taps = weight((3, None), (config.taps, None), heads, channels)
        self.decay_down, self.decay_up = weight(rank, embed), weight(wide, rank)
        self.decay_bias, self.log_rate = weight(heads, channels), weight(heads)
        self.beta = weight(heads, embed)
        if config.full_rank_gate:
            self.gate = weight(wide, embed)
        else:
            self.gate_down, self.gate_up = weight(rank, embed), weight(wide, rank)
        self.gain = weight(channels)
        self.output = weight(embed, wide)

    def describe_cache(self, size: CacheSize) -> pk.KdaState:
        heads, width = self.config.heads, self.config.head_width
        shapes = (size.slots, heads, width, width), (size.slots, 3, self.config.taps - 1, heads, width)
        return pk.KdaState._make(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)

    def project(
        self, x: Float[Array, "tokens width"], state: pk.KdaState, step: Step
    ) -> tuple[Flow, pk.KdaState]:
        if self.config.full_rank_gate:
            gate = step.project(x, self.gate)
        else:
            gate = step.project(step.project(x, self.gate_down), self.gate_up)
        q, k, v = (step.project(x, matrix) for matrix in (self.query, self.key, self.value))
        decay = step.project(step.project(x, self.decay_down), self.decay_up, jnp.float32)
        q, k, v, decay, gate = (a.reshape(len(x), self.config.heads, -1) for a in (q, k, v, decay, gate))
        return {
            "projected": pk.KdaInputs(q, k, v, decay, step.project(x, self.beta, jnp.float32), gate)
        }, state

    def attend(
        self, flow: Flow, state: pk.KdaState, step: Step
    ) -> tuple[Float[Array, "tokens width"], pk.KdaState]:
        out, state = pk.gated_kda(
            flow["projected"],
            pk.KdaWeights(*map(stored, (self.taps, self.log_rate, self.decay_bias, self.gain))),
            state,
            step.sequences,
            lower_bound=self.config.lower_bound,
            eps=self.eps,
            backend=step.backend,
        )
        return step.project(out.reshape(len(out), -1), self.output, jnp.float32), state
