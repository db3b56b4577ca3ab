"""One step of the optimiser."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from hla_jax.layers.model import Model
from hla_jax.tools.demo import losses
from hla_jax.tools.demo.examples import Images, Text
from hla_jax.tools.demo.recipe import Stage
from hla_jax.tools.demo.weights import Weights, holding, with_rounded_experts

State = tuple[Weights, Any]
_IMAGES_AT_ONCE = 16


class Learner:
    def __init__(self, model: Model, stage: Stage) -> None:
        self._model, self._stage = model, stage
        rate = optax.warmup_cosine_decay_schedule(
            0, stage.rate, stage.steps // 40, stage.steps, stage.rate / 50
        )
        matrices = functools.partial(jax.tree.map, lambda x: x.ndim > 1 and x.size > 64)
        self._optimiser = optax.chain(
            optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.98, weight_decay=0.02, mask=matrices)
        )
        self.update = jax.jit(self._update)

    def start(self, weights: Weights) -> State:
        return weights, self._optimiser.init(self._trained(weights))

    def _trained(self, weights: Weights) -> Weights:
        return {path: x for path, x in weights.items() if self._stage.trains(path)}

    def _update(self, state: State, images: Images, texts: Text | None) -> tuple[State, Any]:
        """With the loss, and each task's accuracy."""
        (weights, moments), stage = state, self._stage.name
        used = with_rounded_experts(weights) if stage == "sparse" else weights
        parts: Any = texts
        if texts is None:
            parts = jax.tree.map(lambda x: x.reshape(-1, _IMAGES_AT_ONCE, *x.shape[1:]), images)
        else:
            features = jnp.concatenate(losses.features_of(holding(self._model, weights), images))

        def loss(trained: Weights, part: Any) -> tuple[Array, Array]:
            model = holding(self._model, used | trained)
            if texts is None:
                return losses.tower_loss(model, trained["probe"], part)
            return losses.text_loss(model, self._stage, features, part)

        def add(sums: Weights, part: Any) -> tuple[Weights, Any]:
            figures, gradients = jax.value_and_grad(loss, has_aux=True)(self._trained(used), part)
            return jax.tree.map(jnp.add, sums, gradients), figures

        # In turns, so that the activations stay in the processor's cache.
        sums, (values, right) = lax.scan(add, jax.tree.map(jnp.zeros_like, self._trained(weights)), parts)
        changes, moments = self._optimiser.update(
            jax.tree.map(lambda x: x / len(values), sums), moments, self._trained(weights)
        )
        weights = weights | optax.apply_updates(self._trained(weights), changes)
        tasks = self._stage.tasks[: len(right)]
        accuracy = {task: right.mean(where=jnp.array([each == task for each in tasks])) for task in tasks}
        return (weights, moments), (values.mean(), accuracy)
