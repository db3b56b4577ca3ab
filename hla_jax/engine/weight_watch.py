"""Detects new values in a model's weights, which invalidate everything cached."""

import weakref
from typing import Any

from hla_jax.layers.executor import Flat
from hla_jax.layers.model import Model


class WeightWatch:
    def __init__(self, model: Model) -> None:
        self._model, self._flat = model, Flat.of(model)
        self.accept()

    def changed(self) -> bool:
        """Whether any weight has been replaced since the last `accept`."""
        leaves = self._flat.leaves(self._model)
        return any(seen() is not leaf for seen, leaf in zip(self._seen, leaves, strict=True))

    def accept(self) -> None:
        self._seen = list(map(_reference, self._flat.leaves(self._model)))


def _reference(value: Any) -> Any:
    """Returns a weak reference if the type allows one, so that replaced weights are freed."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
