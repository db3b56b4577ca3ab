"""The reference router."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.routing import RoutingRule


def route(
    logits: Array, bias: Array | None, ranking: Array | None, experts: Array | None, *, rule: RoutingRule
) -> tuple[Array, Array, Array]:
    scores = jax.nn.softmax(logits, axis=1) if rule.softmax else jax.nn.sigmoid(logits)
    if ranking is None:
        ranking = lax.stop_gradient((logits if rule.softmax else scores) + (0 if bias is None else bias))
    if experts is None:
        experts = jnp.sort(lax.top_k(_within_best_groups(ranking, rule), rule.active)[1], axis=1)
    weights = jnp.take_along_axis(scores, experts, axis=1)
    if rule.renormalise:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return ranking, experts, weights * rule.scale


def _within_best_groups(ranking: Array, rule: RoutingRule) -> Array:
    """Hides the experts outside the groups whose two best are highest."""
    if rule.active_groups == rule.groups:
        return ranking
    grouped = ranking.reshape(len(ranking), rule.groups, -1)
    best = lax.top_k(lax.top_k(grouped, min(2, grouped.shape[2]))[0].sum(axis=-1), rule.active_groups)[1]
    kept = (best[:, None] == jnp.arange(rule.groups)[:, None]).any(axis=-1, keepdims=True)
    return jnp.where(kept, grouped, -jnp.inf).reshape(ranking.shape)
