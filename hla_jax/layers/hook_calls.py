"""Leaves a host call in a traced layer at each point where a user has set a hook."""

from collections.abc import Hashable, Sequence

import jax.numpy as jnp
from jaxtyping import Array

from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.hook_runner import Point
from hla_jax.layers.hooks import Patch, Recorder
from hla_jax.layers.host_calls import host_call
from hla_jax.layers.stage import BY_RANK


class HostHooks(Recorder):
    """On a mesh, it gathers a value for the host, so that a hook sees what it would on one device."""

    def __init__(
        self, hooked: frozenset[str], batch: ForwardBatch, patch: Patch | None, tapped: frozenset[str]
    ) -> None:
        """`tapped` are the points that a draft reads. They are computed too, but need no host call."""
        super().__init__(patch)
        self._hooked, self._batch, self._tapped = hooked, batch, tapped

    def taps(self) -> dict[str, Array]:
        """Returns the values at the tapped points, with all of the rank's tokens."""
        # Copies, since a tap may be the residual stream itself, which the next layer consumes.
        return {name: jnp.copy(self._batch.all_tokens(self.used[name])) for name in self._tapped}

    def __call__(self, name: str, value: Array) -> Array:
        return self._passed(Point(name), value)

    def by_head(self, name: str, value: Array) -> Array:
        if not self.wants(name):
            return self(name, value)
        return self._batch.own_heads(self(name, self._batch.all_heads(value)))

    def choice(self, name: str, ids: Array, count: int) -> Array:
        return self._passed(Point(name, count), ids)

    def wants(self, name: str) -> bool:
        return name in self._hooked or name in self._tapped

    def on_host(self, request: Hashable, results: Sequence[Array], *arrays: Array) -> list[Array]:
        return host_call(request, results, *arrays, spec=BY_RANK)

    def _passed(self, point: Point, value: Array) -> Array:
        if point.field in self._hooked:
            whole = self._batch.all_tokens(value)
            value = self._batch.own_tokens(*self.on_host(point, [whole], whole))
        return super().__call__(point.field, value)
