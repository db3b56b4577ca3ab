"""Keeps the weights on the prefill mesh equal to those of the model that the user holds."""

import weakref
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from hla_jax.layers.model import Model
from hla_jax.layers.weights import named_weights, unpadded_shape
from sharding import transfers


class WeightCopy:
    def __init__(self, original: Model, copy: Model) -> None:
        self._original, self._copy = original, copy
        self._copied = {path: weakref.ref(each.get_value()) for path, each in named_weights(original)}

    def update(self) -> None:
        """Copies the weights that have new values, one at a time through the host. Every process calls it."""
        copies = dict(named_weights(self._copy))
        for path, weight in named_weights(self._original):
            if (value := weight.get_value()) is self._copied[path]():
                continue
            old, real = copies[path].get_value(), tuple(map(slice, unpadded_shape(weight)))
            padded = np.zeros(old.shape, value.dtype)
            padded[real] = self._on_host(value)[real]
            new = jax.make_array_from_callback(old.shape, old.sharding, padded.__getitem__, padded.dtype)
            copies[path].set_value(new)
            self._copied[path] = weakref.ref(value)

    def _on_host(self, value: Any) -> np.ndarray:
        mesh = self._original.mesh
        is_on_mesh = mesh and isinstance(value.sharding, NamedSharding)
        return transfers.fetch(mesh, value) if mesh and is_on_mesh else np.asarray(value)
