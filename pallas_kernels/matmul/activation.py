"""The activation of a gated MLP."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array


@dataclasses.dataclass(frozen=True)
class Activation:
    """Computes `cap(gate) * sigmoid(gate) * cap(up)`, where `cap(x) = c * tanh(x / c)`.

    That is SiTU, and without caps it is SwiGLU. A `limit` first clamps the gate from above, and `up`
    from both sides.
    """

    gate_cap: float | None = None
    up_cap: float | None = None
    limit: float | None = None

    def __call__(self, gate: Array, up: Array, tanh: Callable[[Array], Array] = jnp.tanh) -> Array:
        if self.limit is not None:
            gate, up = _at_most(gate, self.limit), -_at_most(-_at_most(up, self.limit), self.limit)
        return _capped(gate, self.gate_cap, tanh) * jax.nn.sigmoid(gate) * _capped(up, self.up_cap, tanh)


def _at_most(x: Array, limit: float) -> Array:
    """Clamps from above but keeps NaN, which `minimum` in a tile kernel would hide."""
    return jnp.where(x > limit, limit, x)


def _capped(x: Array, cap: float | None, tanh: Callable[[Array], Array]) -> Array:
    return x if cap is None else cap * tanh(x / cap)
