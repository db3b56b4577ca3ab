"""Named hook points, at which values inside the model can be read or replaced.

A layer passes each value through `hooks(name, value)`, and goes on with the result. This happens while
JAX traces the layer, so a point that nobody uses adds nothing to the compiled program.
The engine reads some points itself: see `_MUST_BE_FINITE` and `expert_ids` in programs.py.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

Hooks = Callable[[str, Array], Array]


def no_hooks(name: str, value: Array) -> Array:
    return value


class Patch(NamedTuple):
    """Replacements for the values at some hook points, each with a row for every token."""

    values: Mapping[str, Array]
    rows: Bool[Array, " tokens"]
    """Which rows are replaced. The others belong to other requests."""


class Recorder:
    """Hooks that keep the value at every point, and apply a patch."""

    def __init__(self, patch: Patch | None = None) -> None:
        self._patch = patch
        self.computed: dict[str, Array] = {}
        """The layer's own values, before the patch."""
        self.used: dict[str, Array] = {}
        """The values that the layer went on with."""

    def __call__(self, name: str, value: Array) -> Array:
        self.computed[name] = value
        if self._patch and name in self._patch.values:
            rows = self._patch.rows.reshape(-1, *[1] * (value.ndim - 1))
            value = jnp.where(rows, self._patch.values[name].astype(value.dtype), value)
        self.used[name] = value
        return value
