"""Notices new values in a model's weights, which make all that was cached out of date."""

import weakref
from typing import Any

from hla_jax.layers.executor import Flat
from hla_jax.layers.model import Model


class WeightWatch:
    def __init__(self, model: Model) -> None:
        self._model, self._flat = model, Flat.of(model)
        self._seen = self._references()

    def changed(self) -> bool:
        """Since the last call of `accept`."""
        return any(
            seen() is not now for seen, now in zip(self._seen, self._flat.leaves(self._model), strict=True)
        )

    def accept(self) -> None:
        self._seen = self._references()

    def _references(self) -> list[Any]:
        return list(map(_reference, self._flat.leaves(self._model)))


def _reference(value: Any) -> Any:
    """Weak if it can be, so that replaced weights are freed."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
