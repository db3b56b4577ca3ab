"""One layer, as four pure phases. A runner may cut between any two."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from hla_jax.config import (
    AttentionConfig,
    KdaConfig,
    LatentAttentionConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
)
from hla_jax.layers.attention import Attention
from hla_jax.layers.feed_forward import Mlp, Moe
from hla_jax.layers.kda import Kda
from hla_jax.layers.latent_attention import LatentAttention
from hla_jax.layers.residuals import port
from hla_jax.layers.step import Flow, Step, finite_rows

PHASES = ("project", "attend", "route", "experts")

_PARTS: dict[type, Any] = {
    AttentionConfig: Attention,
    KdaConfig: Kda,
    LatentAttentionConfig: LatentAttention,
    MlpConfig: Mlp,
    MoeConfig: Moe,
}


class Layer(nnx.Module):
    def __init__(self, config: LayerConfig, model: ModelConfig) -> None:
        self.mixer_port, self.feed_forward_port = port(model), port(model)
        self.mixer = _PARTS[type(config.mixer)](config.mixer, model.width, model.eps)
        self.feed_forward = _PARTS[type(config.feed_forward)](config.feed_forward, model.width, model.eps)

    def run(self, phase: str, flow: Flow, cache: Any, index: Array | int, step: Step) -> tuple[Flow, Any]:
        """One of `PHASES` of layer number `index`. Returns what it adds to the flow, and the cache."""
        new, cache = getattr(self, f"_{phase}")(flow, cache, 2 * index, step)
        # Selection and routing turn NaN into ordinary ids, so they report it too.
        if "finite" in new:
            new["first_bad"] = jnp.where(
                new.pop("finite"), flow["first_bad"], jnp.minimum(flow["first_bad"], index)
            )
        return new, cache

    def _project(self, flow: Flow, cache: Any, depth: Array | int, step: Step) -> tuple[Flow, Any]:
        x, mixing = self.mixer_port.enter(flow["stream"], depth, step)
        projected, cache = self.mixer.project(x, cache, step)
        return {"attn_in": x, "mixing": mixing, **projected}, cache

    def _attend(self, flow: Flow, cache: Any, depth: Array | int, step: Step) -> tuple[Flow, Any]:
        out, cache = self.mixer.attend(flow, cache, step)
        stream, _ = self.mixer_port.add(flow["stream"], out, depth, flow["mixing"])
        return {"attn_out": out, "stream": stream}, cache

    def _route(self, flow: Flow, cache: Any, depth: Array | int, step: Step) -> tuple[Flow, Any]:
        x, mixing = self.feed_forward_port.enter(flow["stream"], depth + 1, step)
        return {"ffn_in": x, "mixing": mixing, **self.feed_forward.route(x, step)}, cache

    def _experts(self, flow: Flow, cache: Any, depth: Array | int, step: Step) -> tuple[Flow, Any]:
        out = self.feed_forward(flow, step)
        stream, hidden = self.feed_forward_port.add(flow["stream"], out, depth + 1, flow["mixing"])
        return {"ffn_out": out, "hidden": hidden, "stream": stream, "finite": finite_rows(hidden)}, cache
