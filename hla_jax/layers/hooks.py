"""Named hook points, at which values inside the model can be read or replaced.

A layer passes each value through `hooks(name, value)`, and goes on with the result. This happens while
JAX traces the layer, so a point that nobody uses adds nothing to the compiled program.
The engine reads some points itself: see `_MUST_BE_FINITE` and `expert_ids` in programs.py.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

RULED_OUT = -1e30
"""What a hook's minus infinity becomes, where it rules out a token or an expert, or erases a state."""


class Hooks:
    """The hook points of one layer. This base class leaves every value as it is."""

    def __call__(self, name: str, value: Shaped[Array, "tokens *row"]) -> Array:
        return value

    def by_head(self, name: str, value: Shaped[Array, "tokens heads *row"]) -> Array:
        """Passes a value of which a device of a mesh has only its own heads."""
        return self(name, value)

    def choice(self, name: str, ids: Int[Array, "tokens picks"], count: int) -> Array:
        """Passes ids from 0 to below `count`, so that a replacement can be checked."""
        return self(name, ids)

    def wants(self, name: str) -> bool:
        """Whether a user has hooked a point. Layers ask before they compute what a fused operator hides."""
        return False

    def on_host(self, request: Hashable, results: Sequence[Array], *arrays: Array) -> list[Array]:
        """Has the host work out a point that `wants`, from whole arrays. See derived_points.py."""
        raise NotImplementedError


no_hooks = Hooks()


class Patch(NamedTuple):
    """Replacements for the values at some hook points, each with a row for every token."""

    values: Mapping[str, Array]
    rows: Bool[Array, " tokens"]
    """Which rows are replaced. The others belong to other requests."""


class Recorder(Hooks):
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
