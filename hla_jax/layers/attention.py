"""Grouped-query attention (GQA) with RoPE."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hla_jax.config import AttentionConfig
from hla_jax.layers.batch import ForwardBatch, Projection
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.cost import FLOAT_BYTES, MixerCost, StepShape, Work, attention_bytes_sent
from hla_jax.layers.derived_points import show_attention
from hla_jax.layers.hooks import Hooks, no_hooks
from hla_jax.layers.mixer import Mixer
from hla_jax.layers.registry import implements
from hla_jax.layers.weights import weight, weight_if
from pallas_kernels.cache.reference import rotated_rows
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
        q, k, v = batch.linears(
            x,
            Projection(self.query, bias=self.query_bias),
            Projection(self.key, bias=self.key_bias),
            Projection(self.value, bias=self.value_bias),
        )
        q, gate = batch.split_channels(q.reshape(tokens, -1, (1 + config.gated) * d), d)
        k, v = k.reshape(tokens, -1, d), v.reshape(tokens, -1, d)
        if config.head_norm:
            q = batch.rms_norm(q, self.query_gain, self.eps, config.gain_offset)
            k = batch.rms_norm(k, self.key_gain, self.eps, config.gain_offset)

        if hooks.wants("attention_weights"):
            frequencies = jnp.array(config.rotary.frequencies, jnp.float32)
            queries, rows = rotated_rows(q, k, v, frequencies, batch.sequences, scale=config.rotary.scale)
            show_attention(hooks, batch, queries, batch.all_heads(rows[..., :d]), cache, d**-0.5)
        out, cache = batch.rotary_attention(q, k, v, cache, config.rotary, scale=d**-0.5)
        out = out.reshape(tokens, -1)
        if config.gated:
            out = batch.gated_sum(out, gate.reshape(out.shape))  # out * sigmoid(gate)
        out = hooks.by_head("head_out", out.reshape(tokens, -1, d))
        return batch.linear(out.reshape(tokens, -1), self.output, jnp.float32, self.output_bias), cache

    def describe_cache(self, spec: CacheSpec) -> Pool:
        """Each row of the KV cache is a key followed by its value."""
        width = self.config.head_width
        return spec.kv_pool((self.config.key_heads, "heads"), 2 * width, split=width)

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
