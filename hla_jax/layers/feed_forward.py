"""The feed-forward parts: a gated MLP, and a mixture of experts (MoE) with an optional latent space."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from hla_jax.config import MlpConfig, MoeConfig
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.hooks import Hooks, no_hooks
from hla_jax.layers.quantised import mxfp4_weight
from hla_jax.layers.registry import implements
from hla_jax.layers.rounding import narrow_sigmoid, ordered_sum, rounded
from hla_jax.layers.weights import operand, weight, weight_if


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
        return out if self.down_bias is None else out + operand(self.down_bias)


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
            u = batch.rms_norm(u, self.latent_gain, self.eps)
        out = batch.linear(u, self.latent_up, jnp.float32) if config.latent_width else u.astype(jnp.float32)

        if config.shared:
            gate = narrow_sigmoid(batch.linear(x, self.shared_gate, jnp.float32)) if config.shared_gate else 1
            out += rounded(gate * self.shared(x, batch))
        return out

    def route(
        self, x: Float[Array, "tokens width"], batch: ForwardBatch, hooks: Hooks = no_hooks
    ) -> tuple[Int[Array, "tokens active"], Float[Array, "tokens active"]]:
        """Returns each token's experts in ascending order, and their weights."""
        # s = sigmoid(router x);  the highest s + router_bias are chosen, with weight = scale * s / sum(s)
        config, logits = self.config, batch.linear(x, self.router, jnp.float32)
        if config.softmax:
            scores, ranking = jnp.exp(logits - logits.max(axis=1, keepdims=True)), logits
        else:
            scores = narrow_sigmoid(logits)
            ranking = scores + operand(self.router_bias)
        ranking = self._within_best_groups(hooks("expert_scores", lax.stop_gradient(ranking)))
        ids = hooks("expert_ids", jnp.sort(lax.top_k(ranking, config.active)[1], axis=1))
        weights = jnp.take_along_axis(scores, ids, axis=1)
        if config.renormalise:
            weights /= ordered_sum(weights, 1) + 1e-20
        elif config.softmax:
            weights /= scores.sum(axis=1, keepdims=True)
        return ids, hooks("expert_weights", weights * config.scale)

    def experts(
        self, x: Array, ids: Array, weights: Array, batch: ForwardBatch
    ) -> Float[Array, "tokens inner"]:
        return batch.routed_mlp(
            x, (self.gate, self.up, self.down), ids, weights, self.config.expert.activation
        )

    def _within_best_groups(self, ranking: Array) -> Array:
        """Hides the experts outside the groups whose two best are highest."""
        if self.config.active_groups == self.config.groups:
            return ranking
        grouped = ranking.reshape(len(ranking), self.config.groups, -1)
        best = lax.top_k(lax.top_k(grouped, 2)[0].sum(axis=-1), self.config.active_groups)[1]
        kept = (best[:, None] == jnp.arange(self.config.groups)[:, None]).any(axis=-1, keepdims=True)
        return jnp.where(kept, grouped, -jnp.inf).reshape(ranking.shape)
