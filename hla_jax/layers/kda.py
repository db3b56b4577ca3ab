"""KDA: linear attention by a delta rule, with a decay for each channel. Gated DeltaNet is a case of it."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import pallas_kernels as pk
from hla_jax.config import KdaConfig
from hla_jax.layers.batch import ForwardBatch, Projection
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.cost import FLOAT_BYTES, MixerCost, StepShape, Work, ring_share
from hla_jax.layers.derived_points import hooked_kda
from hla_jax.layers.hooks import Hooks, no_hooks
from hla_jax.layers.mixer import Mixer
from hla_jax.layers.registry import implements
from hla_jax.layers.weights import operand, weight


@implements(KdaConfig)
class Kda(Mixer):
    def __init__(self, config: KdaConfig, width: int, eps: float) -> None:
        self.config, self.eps = config, eps
        embed, heads, rank = (width, "embed"), (config.heads, "heads"), (config.key_width, "rank")
        keys = (config.key_heads * config.key_width, "heads")
        values = (config.heads * config.value_width, "heads")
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

    def __call__(
        self,
        x: Float[Array, "tokens width"],
        cache: pk.KdaState,
        batch: ForwardBatch,
        hooks: Hooks = no_hooks,
    ) -> tuple[Float[Array, "tokens width"], pk.KdaState]:
        config, tokens = self.config, len(x)
        # q, k, v = projections of x;  beta = b_proj x;  z = f_b_proj f_a_proj x;  gate = g_proj x
        q, k, v, beta, z, gate = batch.linears(
            x,
            *map(Projection, (self.query, self.key, self.value)),
            Projection(self.beta, jnp.float32),
            Projection(self.decay, jnp.float32) if config.decay_per_head else Projection(self.decay_down),
            Projection(self.gate if config.full_rank_gate else self.gate_down),
        )
        if not config.decay_per_head:
            z = batch.linear(z, self.decay_up, jnp.float32)
        if not config.full_rank_gate:
            gate = batch.linear(gate, self.gate_up)
        q, k = q.reshape(tokens, -1, config.key_width), k.reshape(tokens, -1, config.key_width)
        v, z = v.reshape(tokens, -1, config.value_width), z.reshape(*beta.shape, -1)
        z = hooks.by_head("decay_logits", z)

        # One operator does the rest, per head. pallas_kernels/kda/gates.py and reference.py spell it out:
        #   q, k, v = SiLU(convolution(q, k, v)), with q and k then normalised
        #   g = lower_bound * sigmoid(exp(A_log) * (z + dt_bias)),
        #       or without a bound, -exp(A_log) * softplus(z + dt_bias)
        #   S = diag(exp(g)) S;  S += sigmoid(beta) k (v - S^T k)^T
        #   out = RMSNorm(S^T q; o_norm) * sigmoid(gate)
        out, cache = hooked_kda(batch, hooks)(
            pk.KdaInputs(q, k, v, z, beta, gate.reshape(v.shape)),
            pk.KdaWeights(*map(operand, (self.taps, self.log_rate, self.decay_bias, self.gain))),
            cache,
            lower_bound=config.lower_bound,
            silu_gate=config.silu_gate,
            eps=self.eps,
        )
        out = hooks.by_head("head_out", out)
        return batch.linear(out.reshape(tokens, -1), self.output, jnp.float32), cache

    def describe_cache(self, spec: CacheSpec) -> pk.KdaState:
        config = self.config
        state = functools.partial(spec.kda_state, key_heads=config.key_heads)
        return pk.KdaState(
            state((config.heads, "heads"), config.key_width, config.value_width),
            state(config.taps - 1, (config.key_heads, "heads"), self._channels),
        )

    def recurrent_state(self, cache: pk.KdaState) -> Float[Array, "slots heads key value"]:
        return cache.recurrent

    @property
    def _channels(self) -> int:
        """The channels of the short convolution for each key head: its q, its k, and its heads' v."""
        config = self.config
        return 2 * config.key_width + config.heads // config.key_heads * config.value_width

    class Cost(MixerCost):
        def per_token(self, visible: np.ndarray) -> Work:
            state = 0 * visible + math.prod(self.config.state_shape)
            return Work(3 * state, state)

        def on_device(self, step: StepShape, work: Work, itemsize: int) -> tuple[Any, Any]:
            # The scan runs the recurrence twice. The state is read and written.
            own = self._own_heads(step) / self.config.heads
            share = 2 / step.degrees.rank_devices if self._scans(step) else own
            return share * work.mixing, 2 * FLOAT_BYTES * own * work.read

        def bytes_sent(self, step: StepShape, itemsize: int) -> float:
            config, shards = self.config, step.token_shards
            if self._scans(step):
                return (2 * (shards - 2).bit_length() + 1 + 3 * ring_share(shards)) * self._state_bytes(step)
            per_head = config.value_width * itemsize  # the output
            if step.split:  # the inputs go to the state too
                keys = 2 * config.key_width * config.key_heads / config.heads
                gates = 1 + (1 if config.decay_per_head else config.key_width)
                per_head += (keys + 2 * config.value_width) * itemsize + gates * FLOAT_BYTES
            return (shards - 1) * step.rows * self._own_heads(step) * per_head

        def working_bytes(self, step: StepShape, backend: str, itemsize: int) -> float:
            heads, scans = self.config.heads // step.degrees.attn_tp, self._scans(step)
            channels = step.rows * heads * self.config.value_width
            fused = backend != "tpu" and not scans
            between = 0 if fused and backend != "gpu" else 7 * itemsize if fused else 14 * FLOAT_BYTES
            moved = step.split and step.token_shards > 1 and not scans
            own = 1 if scans else self._own_heads(step) / heads
            states = 0 if fused else 3 * step.sequences * own * self._state_bytes(step)
            return channels * ((1 + moved) * (5 * itemsize + FLOAT_BYTES) + between) + states

        def _scans(self, step: StepShape) -> bool:
            return step.split and step.token_shards > 1 and step.sequences == 1

        def _own_heads(self, step: StepShape) -> int:
            """Counts the heads whose state a device holds, with padding."""
            config = self.config
            return -(-config.key_heads // step.degrees.rank_devices) * (config.heads // config.key_heads)

        def _state_bytes(self, step: StepShape) -> int:
            """Counts the state of one sequence's heads along `attn_tp`, which the scan sends whole."""
            return math.prod(self.config.state_shape) // step.degrees.attn_tp * FLOAT_BYTES
