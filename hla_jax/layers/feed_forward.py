"""The dense MLP, and the mixture of experts with its optional latent space."""

import functools

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

import pallas_kernels as pk
from hla_jax.config import MlpConfig, MoeConfig
from hla_jax.layers.feeding import Feed
from hla_jax.layers.rounding import narrow_sigmoid, ordered_sum, rounded
from hla_jax.layers.step import Flow, Step, finite_rows
from hla_jax.layers.weights import Mxfp4Weight, stored, weight, weight_if


class Mlp(nnx.Module):
    def __init__(self, config: MlpConfig, width: int, eps: float) -> None:
        self.config = config
        embed, hidden = (width, "embed"), (config.width, "mlp")
        self.gate, self.up, self.down = weight(hidden, embed), weight(hidden, embed), weight(embed, hidden)
        self.gate_bias, self.up_bias, self.down_bias = (
            weight_if(config.bias, axis) for axis in (hidden, hidden, embed)
        )

    def route(self, x: Float[Array, "tokens width"], step: Step, feed: Feed) -> Flow:
        return {}

    def __call__(self, flow: Flow, step: Step) -> Float[Array, "tokens width"]:
        return self.apply(flow["ffn_in"], step)

    def apply(self, x: Float[Array, "tokens width"], step: Step) -> Float[Array, "tokens width"]:
        out = step.summed(
            "mlp", functools.partial(self._without_last_bias, step.without_padding(self.down)), x
        )
        return out if self.down_bias is None else out + stored(self.down_bias)

    def _without_last_bias(
        self, down: nnx.Param, x: Float[Array, "tokens width"], step: Step
    ) -> Float[Array, "tokens width"]:
        activation = self.config.activation
        if not self.config.bias:
            matrices = map(stored, (self.gate, self.up, down))
            return pk.gated_mlp(x, *matrices, activation=activation, **step.options).astype(jnp.float32)
        gate = step.project(x, self.gate, jnp.float32, self.gate_bias)
        hidden = activation(gate, step.project(x, self.up, jnp.float32, self.up_bias))
        return step.project(hidden.astype(x.dtype), down, jnp.float32)


class Moe(nnx.Module):
    def __init__(self, config: MoeConfig, width: int, eps: float) -> None:
        self.config, self.eps = config, eps
        embed, experts, hidden = (width, "embed"), (config.experts, "experts"), (config.expert.width, "mlp")
        inner = (config.latent_width, "rank") if config.latent_width else embed
        self.router = weight((config.experts, "joined"), embed)
        if not config.softmax:
            self.router_bias = weight((config.experts, None))
        stack = Mxfp4Weight if config.mxfp4 else weight
        self.gate, self.up = stack(experts, hidden, inner), stack(experts, hidden, inner)
        self.down = stack(experts, inner, hidden)
        if config.latent_width:
            self.latent_down = weight((config.latent_width, "joined"), embed)
            self.latent_up = weight((width, "joined"), inner)
        if config.latent_norm:
            self.latent_gain = weight(inner)
        if config.shared:
            self.shared = Mlp(config.shared, width, eps)
        if config.shared_gate:
            self.shared_gate = weight((1, None), embed)

    def route(self, x: Float[Array, "tokens width"], step: Step, feed: Feed) -> Flow:
        config = self.config
        logits = step.project(x, self.router, jnp.float32)
        if config.softmax:
            scores, preference = (
                jnp.exp(logits - logits.max(axis=1, keepdims=True)),
                lax.stop_gradient(logits),
            )
        else:
            scores = narrow_sigmoid(logits)
            preference = lax.stop_gradient(scores + stored(self.router_bias))
        ids = jnp.sort(lax.top_k(self._within_best_groups(preference), config.active)[1], axis=1)
        picked = feed({"expert_ids": ids})
        shares = jnp.take_along_axis(scores, picked["expert_ids"], axis=1)
        if config.renormalise:
            shares /= ordered_sum(shares, 1) + 1e-20
        elif config.softmax:
            shares /= scores.sum(axis=1, keepdims=True)
        weights = feed({"expert_weights": shares * config.scale})
        return {**picked, **weights, "expert_scores": preference, "finite": finite_rows(preference)}

    def _within_best_groups(self, preference: Array) -> Array:
        """Hides the experts outside the groups whose two best are highest."""
        if self.config.active_groups == self.config.groups:
            return preference
        grouped = preference.reshape(len(preference), self.config.groups, -1)
        best = lax.top_k(lax.top_k(grouped, 2)[0].sum(axis=-1), self.config.active_groups)[1]
        kept = (best[:, None] == jnp.arange(self.config.groups)[:, None]).any(axis=-1, keepdims=True)
        return jnp.where(kept, grouped, -jnp.inf).reshape(preference.shape)

    def expert_inputs(self, x: Float[Array, "tokens width"], step: Step) -> Float[Array, "tokens inner"]:
        return step.project(x, self.latent_down) if self.config.latent_width else x

    def routed(self, x: Array, ids: Array, shares: Array, step: Step) -> Float[Array, "tokens inner"]:
        stacks = [stored(stack) for stack in (self.gate, self.up, self.down)]
        return step.routed_mlp(x, stacks, ids, shares, self.config.expert.activation)

    def __call__(self, flow: Flow, step: Step) -> Float[Array, "tokens width"]:
        config, x = self.config, flow["ffn_in"]
        if (out := flow.get("routed")) is None:  # a runner that streams the experts has summed them
            out = self.routed(self.expert_inputs(x, step), flow["expert_ids"], flow["expert_weights"], step)
        if config.latent_norm:
            out = step.norm(out, self.latent_gain, self.eps)
        out = (
            step.project(out, self.latent_up, jnp.float32) if config.latent_width else out.astype(jnp.float32)
        )
        if not config.shared:
            return out
        share = narrow_sigmoid(step.project(x, self.shared_gate, jnp.float32)) if config.shared_gate else 1
        return out + rounded(share * self.shared.apply(x, step))
