"""One step of the optimiser."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from hla_jax.layers.model import Model
from hla_jax.tools.demo import losses
from hla_jax.tools.demo.examples import Images, Text
from hla_jax.tools.demo.recipe import Stage
from hla_jax.tools.demo.weights import Weights, with_rounded_experts, with_weights
from hla_jax.training.accumulation import accumulate
from hla_jax.training.optimizers import adamw

State = tuple[Weights, Any]
_IMAGE_MICROBATCH = 16


class Learner:
    def __init__(self, model: Model, stage: Stage) -> None:
        self._model, self._stage = model, stage
        warmup_steps = stage.steps // 40
        rate = optax.warmup_cosine_decay_schedule(0, stage.rate, warmup_steps, stage.steps, stage.rate / 50)
        matrices = functools.partial(jax.tree.map, lambda x: x.ndim > 1 and x.size > 64)
        self._optimiser = adamw(rate, weight_decay=0.02, b2=0.98, mask=matrices)
        self.update = jax.jit(self._update)

    def start(self, weights: Weights) -> State:
        return weights, self._optimiser.init(self._trainable(weights))

    def _trainable(self, weights: Weights) -> Weights:
        return {path: x for path, x in weights.items() if self._stage.trains(path)}

    def _update(self, state: State, images: Images, texts: Text | None) -> tuple[State, Any]:
        """Returns the next state, with the loss and each task's accuracy."""
        (weights, opt_state), stage = state, self._stage.name
        used = with_rounded_experts(weights) if stage == "sparse" else weights
        microbatches: Any = texts
        if texts is None:
            microbatches = jax.tree.map(lambda x: x.reshape(-1, _IMAGE_MICROBATCH, *x.shape[1:]), images)
        else:
            features = jnp.concatenate(losses.image_features(with_weights(self._model, weights), images))

        def loss(trained: Weights, microbatch: Any) -> tuple[Array, Array]:
            model = with_weights(self._model, used | trained)
            if texts is None:
                return losses.tower_loss(model, trained["probe"], microbatch)
            return losses.text_loss(model, self._stage, features, microbatch)

        params = self._trainable(weights)
        # Gradient accumulation keeps the activations in the CPU's cache.
        gradient_of = functools.partial(jax.value_and_grad(loss, has_aux=True), self._trainable(used))
        (values, right), sums = accumulate(gradient_of, microbatches)
        gradients = jax.tree.map(lambda x: x / len(values), sums)
        updates, opt_state = self._optimiser.update(gradients, opt_state, params)
        weights = weights | optax.apply_updates(params, updates)
        tasks = self._stage.tasks[: len(right)]
        accuracy = {task: right.mean(where=jnp.array([each == task for each in tasks])) for task in tasks}
        return (weights, opt_state), (values.mean(), accuracy)
