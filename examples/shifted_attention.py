"""A new mixer and a family that uses it, in one file outside the package.

The mixer is attention whose keys and values also see the token before, as in RWKV's token shift:

    u_t = x_t + shift * x_(t-1)
    out = output · Attention(query · x, key · u, value · u)

So it has both kinds of cache: recurrent state for the last token, and a paged KV cache.
Import this file, and `hla_jax.load` takes checkpoints whose `model_type` is "shifted".
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import hla_jax
from hla_jax.config import LayerConfig, MixerConfig, MlpConfig, ModelConfig
from hla_jax.families import Fields, Layout, Release
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.cost import MixerCost, Work
from hla_jax.layers.hooks import Hooks, no_hooks
from hla_jax.layers.mixer import Mixer
from hla_jax.layers.registry import implements
from hla_jax.layers.weights import operand, weight


@dataclass(frozen=True, kw_only=True)
class ShiftedAttentionConfig(MixerConfig):
    kind: ClassVar[str] = "shifted"
    heads: int
    head_width: int


class ShiftedCache(NamedTuple):
    last_input: Float[Array, "slots 1 width"]
    keys_and_values: Float[Array, "pages page_size heads 2*head_width"]


@implements(ShiftedAttentionConfig)
class ShiftedAttention(Mixer):
    def __init__(self, config: ShiftedAttentionConfig, width: int, eps: float) -> None:
        self.config, self.width = config, width
        embed, heads = (width, "embed"), (config.heads * config.head_width, "heads")
        self.query, self.key, self.value = (weight(heads, embed) for _ in range(3))
        self.shift, self.output = weight(embed), weight(embed, heads)

    def __call__(
        self,
        x: Float[Array, "tokens width"],
        cache: ShiftedCache,
        batch: ForwardBatch,
        hooks: Hooks = no_hooks,
    ) -> tuple[Float[Array, "tokens width"], ShiftedCache]:
        tokens, d = len(x), self.config.head_width
        (previous, _), last_input = batch.windows(x.astype(jnp.float32), cache.last_input)
        u = (x + operand(self.shift) * previous).astype(x.dtype)

        q = batch.linear(x, self.query).reshape(tokens, -1, d)
        k, v = (batch.linear(u, matrix).reshape(q.shape) for matrix in (self.key, self.value))
        rows = jnp.concatenate([k, v], axis=-1)
        out, pool = batch.paged_attention(q, rows, cache.keys_and_values, scale=d**-0.5, values=(d, 2 * d))
        out = batch.linear(hooks.by_head("head_out", out).reshape(tokens, -1), self.output, jnp.float32)
        return out, ShiftedCache(last_input, pool)

    def describe_cache(self, spec: CacheSpec) -> ShiftedCache:
        d = self.config.head_width
        rows = spec.kv_pool((self.config.heads, "heads"), 2 * d, split=d)
        return ShiftedCache(spec.state(1, self.width), rows)

    class Cost(MixerCost):
        def per_token(self, visible: np.ndarray) -> Work:
            values = visible * self.config.heads * 2 * self.config.head_width
            return Work(mixing=values, read=values)


LAYOUT = Layout(
    outer={"embedding": "embedding.weight", "output_port.gain": "norm.weight", "head": "head.weight"},
    layer_prefix="model.layers.{}.",
    layer={
        "mixer_port.gain": "mixer_norm.weight",
        "feed_forward_port.gain": "mlp_norm.weight",
        **{f"shifted.{name}": f"{name}.weight" for name in ("query", "key", "value", "shift", "output")},
        **{f"mlp.{name}": f"{name}.weight" for name in ("gate", "up", "down")},
    },
)


def read(fields: Fields) -> Release:
    width, heads = fields.integer("hidden_size"), fields.integer("num_attention_heads")
    mixer = ShiftedAttentionConfig(heads=heads, head_width=width // heads)
    layer = LayerConfig(mixer, MlpConfig(fields.integer("intermediate_size")))
    config = ModelConfig(
        vocab_size=fields.integer("vocab_size"),
        width=width,
        eps=1e-6,
        layers=(layer,) * fields.integer("num_hidden_layers"),
        max_positions=4096,
    )
    return Release("shifted", config, [LAYOUT], stop_ids=[])


hla_jax.register_family("shifted", read)
