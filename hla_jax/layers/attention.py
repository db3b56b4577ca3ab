"""Grouped-query attention."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hla_jax.config import AttentionConfig
from hla_jax.layers import hot_rows
from hla_jax.layers.cache_size import CacheSize
from hla_jax.layers.rotary import rotate
from hla_jax.layers.step import Flow, Step
from hla_jax.layers.weights import weight, weight_if


class Attention(nnx.Module):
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

    def describe_cache(self, size: CacheSize) -> Any:
        """A row is a key, then its value."""
        return hot_rows.describe_rows(size, (self.config.key_heads, "heads"), 2 * self.config.head_width)

    def project(self, x: Float[Array, "tokens width"], pages: Any, step: Step) -> tuple[Flow, Any]:
        config, width = self.config, self.config.head_width
        both = step.project(x, self.query, bias=self.query_bias).reshape(
            len(x), -1, (1 + config.gated) * width
        )
        q, gate = both[..., :width], both[..., width:]
        k = step.project(x, self.key, bias=self.key_bias).reshape(len(x), -1, width)
        v = step.project(x, self.value, bias=self.value_bias).reshape(k.shape)
        if self.query_gain is not None and self.key_gain is not None:
            q = step.norm(q, self.query_gain, self.eps, offset=config.gain_offset)
            k = step.norm(k, self.key_gain, self.eps, offset=config.gain_offset)
        _, positions = step.sequences.locate(len(x))
        angles = positions[:, None].astype(jnp.float32) * jnp.array(config.rotary.frequencies, jnp.float32)
        q, k = (rotate(heads, angles, config.rotary.scale) for heads in (q, k))
        new, pages = hot_rows.with_rows(pages, jnp.concatenate([k, v], -1), True, step)
        return new | {"projected": (q, gate)}, pages

    def read(self, flow: Flow, pages: hot_rows.HotRows, step: Step) -> Flow:
        return hot_rows.one_pass(flow["projected"][0], pages, flow, step, **self._softmax)

    @property
    def _softmax(self) -> dict[str, Any]:
        width = self.config.head_width
        return {"scale": width**-0.5, "values": (width, 2 * width)}

    def attend(self, flow: Flow, pages: Any, step: Step) -> tuple[Float[Array, "tokens width"], Any]:
        q, gate = flow["projected"]
        out = hot_rows.attention(q, pages, flow, step, **self._softmax)
        if self.config.gated:
            out = (out * jax.nn.sigmoid(gate.astype(jnp.float32))).astype(out.dtype)
        return step.project(out.reshape(len(out), -1), self.output, jnp.float32, self.output_bias), pages
