"""Splits a model's weights into an ordinary tree of those to train, and the frozen rest."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from jax import lax
from jaxtyping import Array

from hla_jax import memory
from hla_jax.cache.pools import free_bytes
from hla_jax.layers.model import Model
from hla_jax.layers.weights import named_weights, unpadded_shape
from hla_jax.training.interrupts import deferring_interrupt

Tree = dict[str, Any]
"""Arrays in nested dicts, such as `tree["layers"]["0"]["mixer"]["query"]`."""


def to_float32(model: Model, kind: type[nnx.Variable] = nnx.Param) -> None:
    """Widens parameters in place. BF16 has 8 bits of precision, so most updates would be rounded away."""
    for _, variable in named_weights(model):
        if isinstance(variable, kind) and variable.get_value().dtype != jnp.float32:
            variable.set_value(variable.get_value().astype(jnp.float32))


def require_room_to_train_all(model: Model, copies: int) -> None:
    """Checks that each device can hold so many float32 copies of its parameters, in place of its own."""
    values = (each.get_value() for _, each in named_weights(model) if isinstance(each, nnx.Param))
    shards = [(math.prod(x.sharding.shard_shape(x.shape)), x.dtype.itemsize) for x in values]
    needed = sum(size * (4 * copies - held) for size, held in shards)
    advice = "give a lora_rank, or a larger mesh"
    memory.require_room("training all parameters", needed, free_bytes(model.mesh), advice)


class Parameters:
    """The variables of one kind. A variable that several weights share counts once."""

    def __init__(self, model: Model, kind: type[nnx.Variable]) -> None:
        first: dict[int, str] = {}
        self._structure, weights = jax.tree.structure(model), dict(named_weights(model))
        self._paths = [first.setdefault(id(variable), path) for path, variable in weights.items()]
        self._trained = {path: weights[path] for path in first.values() if isinstance(weights[path], kind)}
        self._frozen = {path: weights[path] for path in first.values() if path not in self._trained}

    @property
    def paths(self) -> list[str]:
        return list(self._trained)

    def trained(self) -> Tree:
        return _nested({path: variable.get_value() for path, variable in self._trained.items()})

    def frozen(self) -> dict[str, Array]:
        return {path: variable.get_value() for path, variable in self._frozen.items()}

    def unpadded_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns each trained array's shape without what a mesh has added."""
        return {path: unpadded_shape(variable) for path, variable in self._trained.items()}

    def model_with(self, trained: Tree, frozen: dict[str, Array]) -> Model:
        values = frozen | flattened(trained)
        return jax.tree.unflatten(self._structure, [values[path] for path in self._paths])

    def assign(self, trained: Tree) -> None:
        with deferring_interrupt():  # or the model would be partly of one step and partly of another
            for path, value in flattened(trained).items():
                self._trained[path].set_value(value)

    def updated(self, trained: Tree, updates: Tree, gradients: Tree) -> Tree:
        """Adds the updates, except to a mesh's padding and to arrays without a gradient.

        Weight decay would otherwise shrink what no loss restores, such as the routers' biases.
        """
        shapes, changes, slopes = self.unpadded_shapes(), flattened(updates), flattened(gradients)

        def moved(path: str, value: Array) -> Array:
            sizes = enumerate(zip(shapes[path], value.shape, strict=True))
            real = (lax.broadcasted_iota(int, value.shape, axis) < a for axis, (a, b) in sizes if a < b)
            moves = functools.reduce(operator.and_, real, (slopes[path] != 0).any())
            return jnp.where(moves, value + changes[path].astype(value.dtype), value)

        return _nested({path: moved(path, value) for path, value in flattened(trained).items()})


def flattened(tree: Tree) -> dict[str, Any]:
    return traverse_util.flatten_dict(tree, sep=".")


def _nested(by_path: dict[str, Any]) -> Tree:
    return traverse_util.unflatten_dict(by_path, sep=".")
