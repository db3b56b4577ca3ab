"""Grouped-query attention (GQA) with RoPE."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hla_jax.config import AttentionConfig
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.cost import FLOAT_BYTES, MixerCost, StepShape, Work, attention_bytes_sent
from hla_jax.layers.hooks import Hooks, no_hooks
from hla_jax.layers.mixer import Mixer
from hla_jax.layers.registry import implements
from hla_jax.layers.rotary import rotate
from hla_jax.layers.weights import weight, weight_if
from pallas_kernels.pages import Pool


@implements(AttentionConfig)
class Attention(Mixer):
    def __init__(self, config: AttentionConfig, width: int, eps: float) -> None:
        self.config, self.eps = config, eps
        embed, channels = (width, "embed"), (config.head_width, None)
        queries = ((1 + config.gated) * config.heads * config.head_width, "heads")
        keys = (config.key_heads * config.head_width, "heads")
        self.query, self.query_bias = weight(queries, embed), weight_if(config.bias, queries)
        self.key, self.key_bias = weight(keys, embed), weight_if(config.bias, keys)
        self.value, self.value_bias = weight(keys, embed), weight_if(config.bias, keys)
        self.query_gain, self.key_gain = (weight_if(config.head_norm, channels) for _ in range(2))
        self.output = weight(embed, (config.heads * config.head_width, "heads"))
        self.output_bias = weight_if(config.output_bias, embed)

    def __call__(
        self, x: Float[Array, "tokens width"], cache: Pool, batch: ForwardBatch, hooks: Hooks = no_hooks
    ) -> tuple[Float[Array, "tokens width"], Pool]:
        config, tokens, d = self.config, len(x), self.config.head_width
        q_and_gate = batch.linear(x, self.query, bias=self.query_bias).reshape(
            tokens, -1, (1 + config.gated) * d
        )
        q, gate = q_and_gate[..., :d], q_and_gate[..., d:]
        k = batch.linear(x, self.key, bias=self.key_bias).reshape(tokens, -1, d)
        v = batch.linear(x, self.value, bias=self.value_bias).reshape(k.shape)
        if config.head_norm:
            q = batch.rms_norm(q, self.query_gain, self.eps, config.gain_offset)
            k = batch.rms_norm(k, self.key_gain, self.eps, config.gain_offset)

        frequencies = jnp.array(config.rotary.frequencies, jnp.float32)
        angles = batch.positions(tokens)[:, None].astype(jnp.float32) * frequencies
        q, k = rotate(q, angles, config.rotary.scale), rotate(k, angles, config.rotary.scale)

        rows = jnp.concatenate([k, v], axis=-1)
        out, cache = batch.paged_attention(q, rows, cache, scale=d**-0.5, values=(d, 2 * d))
        if config.gated:
            out = (out * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(out.dtype)
        return batch.linear(out.reshape(tokens, -1), self.output, jnp.float32, self.output_bias), cache

    def describe_cache(self, spec: CacheSpec) -> Pool:
        """Each row of the KV cache is a key followed by its value."""
        return spec.kv_pool((self.config.key_heads, "heads"), 2 * self.config.head_width)

    class Cost(MixerCost):
        def per_token(self, visible: np.ndarray) -> Work:
            row = visible * 2 * self.config.head_width
            return Work(row * self.config.heads, row * self.config.key_heads)

        def bytes_sent(self, step: StepShape, itemsize: int) -> float:
            width = self.config.head_width
            return attention_bytes_sent(step, self.config.heads, width, width, itemsize)

        def working_bytes(self, step: StepShape, backend: str, itemsize: int) -> float:
            channels = step.tokens * (self.config.heads // step.degrees.attn_tp) * self.config.head_width
            return channels * (4 * itemsize + (step.page_shards > 1) * FLOAT_BYTES)
