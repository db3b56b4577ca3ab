"""The feed-forward parts: a gated MLP, and a mixture of experts (MoE) with an optional latent space."""

import functools

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from hla_jax.config import MlpConfig, MoeConfig
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.hooks import RULED_OUT, Hooks, no_hooks
from hla_jax.layers.quantised import mxfp4_weight
from hla_jax.layers.registry import implements
from hla_jax.layers.weights import Weight, weight, weight_if
from pallas_kernels.routing import RoutingRule


@implements(MlpConfig)
class Mlp(nnx.Module):
    def __init__(self, config: MlpConfig, width: int, eps: float) -> None:
        self.config = config
        embed, hidden = (width, "embed"), (config.width, "mlp")
        self.gate, self.up, self.down = weight(hidden, embed), weight(hidden, embed), weight(embed, hidden)
        self.gate_bias, self.up_bias, self.down_bias = (
            weight_if(config.bias, axis) for axis in (hidden, hidden, embed)
        )

    def __call__(
        self, x: Float[Array, "tokens width"], batch: ForwardBatch, hooks: Hooks = no_hooks
    ) -> Float[Array, "tokens width"]:
        # out = down activation(gate x, up x)
        matrices = self.gate, self.up, self.down
        out = batch.gated_mlp(x, matrices, self.config.activation, self.gate_bias, self.up_bias)
        return out if self.down_bias is None else batch.add_bias(out, self.down_bias, jnp.float32)


@implements(MoeConfig)
class Moe(nnx.Module):
    def __init__(self, config: MoeConfig, width: int, eps: float) -> None:
        self.config, self.eps = config, eps
        embed, experts, hidden = (width, "embed"), (config.experts, "experts"), (config.expert.width, "mlp")
        inner = (config.latent_width, "rank") if config.latent_width else embed
        self.router = weight((config.experts, "joined"), embed)
        if not config.softmax:
            self.router_bias = weight((config.experts, None))
        stack = mxfp4_weight if config.mxfp4 else weight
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

    def __call__(
        self, x: Float[Array, "tokens width"], batch: ForwardBatch, hooks: Hooks = no_hooks
    ) -> Float[Array, "tokens width"]:
        config = self.config
        ids, weights = self.route(x, batch, hooks)

        # u = sum over the chosen experts of weight * MLP(latent_down x);  out = latent_up RMSNorm(u)
        u = self.experts(batch.linear(x, self.latent_down) if config.latent_width else x, ids, weights, batch)
        if config.latent_norm:
            u = batch.rms_norm(u, self.latent_gain, self.eps, dtype=x.dtype)
        out = batch.linear(u.astype(x.dtype), self.latent_up, jnp.float32) if config.latent_width else u

        # out += shared(x) * sigmoid(shared_gate x)
        if config.shared:
            gate = batch.linear(x, self.shared_gate, jnp.float32) if config.shared_gate else None
            out = batch.gated_sum(self.shared(x, batch), gate, base=out)
        return out.astype(jnp.float32)

    def route(
        self, x: Float[Array, "tokens width"], batch: ForwardBatch, hooks: Hooks = no_hooks
    ) -> tuple[Int[Array, "tokens active"], Float[Array, "tokens active"]]:
        """Returns each token's experts in ascending order, and their weights."""
        # s = sigmoid(router x);  the highest s + router_bias are chosen, with weight = scale * s / sum(s)
        config, logits = self.config, hooks("router_logits", batch.linear(x, self.router, jnp.float32))
        rule = RoutingRule(
            config.active,
            config.softmax,
            config.renormalise,
            config.scale,
            config.groups,
            config.active_groups,
        )
        route = functools.partial(batch.route, logits, None if config.softmax else self.router_bias, rule)
        routing = route()
        # One operator does all that, so it runs again from a value that a hook has replaced.
        if hooks.wants("router_logits"):  # the bias must not bring back an expert that a hook has ruled out
            routing = route(ranking=jnp.where(logits <= RULED_OUT, RULED_OUT, routing.ranking))
        if (ranking := hooks("expert_scores", routing.ranking)) is not routing.ranking:
            routing = route(ranking=ranking)
        if (ids := hooks.choice("expert_ids", routing.experts, config.experts)) is not routing.experts:
            known = (ids >= 0) & (ids < config.experts)  # under jit, nothing could refuse the others
            routing = route(experts=(ids := jnp.where(known, ids, 0)))
            routing = routing._replace(weights=jnp.where(known, routing.weights, jnp.nan))
        return ids, hooks("expert_weights", routing.weights)

    def experts(
        self, x: Array, ids: Array, weights: Array, batch: ForwardBatch
    ) -> Float[Array, "tokens inner"]:
        return batch.routed_mlp(x, self.stacks, ids, weights, self.config.expert.activation)

    @property
    def stacks(self) -> tuple[Weight, Weight, Weight]:
        """The routed experts' matrices. On a mesh, the engine may keep redundant copies of some experts."""
        return self.gate, self.up, self.down
