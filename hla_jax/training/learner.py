"""One step of the optimiser, which changes the model only if all its results are finite."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from hla_jax.errors import NonFiniteError
from hla_jax.layers.model import Model
from hla_jax.training.accumulation import accumulate
from hla_jax.training.distillation import indexer_loss
from hla_jax.training.losses import next_token_loss
from hla_jax.training.packing import Batch
from hla_jax.training.parameters import Parameters, Tree, flattened


class StepMetrics(NamedTuple):
    loss: Any
    indexer_loss: Any
    gradient_norm: Any


class Learner:
    """The model's own arrays are never donated: new weights take the memory of their gradients.

    So a step needs no more memory than with donation, and the model is whole whenever a step is stopped.
    """

    def __init__(
        self, model: Model, parameters: Parameters, optimizer: Any, indexer_weight: float, remat: bool
    ) -> None:
        self.parameters, self._optimizer, self._remat = parameters, optimizer, remat
        has_indexer = any(".indexer." in path for path in parameters.paths)
        self.indexer_weight = indexer_weight if has_indexer else 0.0
        trained = parameters.trained()
        self.state = optimizer.init(trained)
        of_trained = of_state = None
        if model.mesh:
            whole = NamedSharding(model.mesh.stages[0], PartitionSpec())
            of_trained, of_state = jax.tree.map(
                lambda x: x.sharding if isinstance(x.sharding, NamedSharding) else whole,
                (trained, self.state),
            )
        # The state is donated, and an optimiser may start from the weights or use one array twice.
        self.state = jax.jit(lambda x: jax.tree.map(jnp.copy, x), out_shardings=of_state)(self.state)
        self._gradients = jax.jit(self._gradients_of, out_shardings=(None, of_trained))
        self._update = jax.jit(
            self._updated, donate_argnums=(1, 2), out_shardings=(of_trained, of_state, None)
        )

    def step(self, microbatches: Batch) -> StepMetrics:
        trained = self.parameters.trained()
        on_device, gradients = self._gradients(trained, self.parameters.frozen(), microbatches)
        metrics = StepMetrics._make(map(float, on_device))
        if not np.isfinite(metrics).all():
            raise NonFiniteError(_cause(metrics, gradients))
        trained, self.state, is_finite = self._update(trained, gradients, self.state)
        if not is_finite:
            raise NonFiniteError("the optimiser's update is not finite")
        self.parameters.assign(trained)
        return metrics

    def _gradients_of(self, trained: Tree, frozen: dict[str, Array], microbatches: Batch) -> tuple[Any, Tree]:
        def losses(trained: Tree, batch: Batch) -> tuple[Array, Array]:
            model = self.parameters.model_with(trained, frozen)
            if not self.indexer_weight:
                return (loss := next_token_loss(model, batch, self._remat)), jnp.stack([loss, 0])
            with indexer_loss(model) as distilled:
                loss = next_token_loss(model, batch, self._remat)
            divergence = distilled(batch.token_weights)
            return loss + self.indexer_weight * divergence, jnp.stack([loss, divergence])

        differentiated = jax.value_and_grad(losses, has_aux=True)
        (_, parts), gradients = accumulate(lambda batch: differentiated(trained, batch), microbatches)
        norm = jnp.sqrt(jnp.stack([jnp.square(each).sum() for each in jax.tree.leaves(gradients)]).sum())
        return (*parts.sum(axis=0), norm), gradients

    def _updated(self, trained: Tree, gradients: Tree, state: Any) -> tuple[Tree, Any, Array]:
        updates, state = self._optimizer.update(gradients, state, trained)
        trained = self.parameters.updated(trained, updates, gradients)
        return trained, state, jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(trained)]).all()


def _cause(metrics: StepMetrics, gradients: Tree) -> str:
    if not np.isfinite(metrics.loss):
        return f"the loss is {metrics.loss}"
    if not np.isfinite(metrics.indexer_loss):
        return f"the indexer's loss is {metrics.indexer_loss}"
    bad = (path for path, each in flattened(gradients).items() if not jnp.isfinite(each).all())
    return f"the gradient of {path} is not finite" if (path := next(bad, "")) else "the gradients overflow"
