"""Detects new values in a model's weights, which invalidate everything cached."""

import weakref
from typing import Any

from hla_jax.errors import ConfigError
from hla_jax.layers.executor import Flattener
from hla_jax.layers.model import Model


class WeightWatch:
    def __init__(self, model: Model) -> None:
        self._model, self._flattener = model, Flattener.of(model)
        self.accept()

    def changed(self) -> bool:
        """Whether any weight has been replaced since the last `accept`."""
        try:
            leaves = self._flattener.leaves(self._model)
        except AttributeError as cause:
            raise ConfigError(f"the model's structure has changed since it was loaded: {cause}") from None
        return any(seen() is not leaf for seen, leaf in zip(self._seen, leaves, strict=True))

    def accept(self) -> None:
        self._seen = list(map(_reference, self._flattener.leaves(self._model)))


def _reference(value: Any) -> Any:
    """Returns a weak reference if the type allows one, so that replaced weights are freed."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
