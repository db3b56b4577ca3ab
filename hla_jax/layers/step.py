"""What every layer is told about the step that it computes."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

import pallas_kernels as pk
from hla_jax.layers.weights import stored

# The values that pass from phase to phase, by name. Only `BETWEEN_LAYERS` outlive their layer.
Flow = dict[str, Any]
BETWEEN_LAYERS = ("stream", "first_bad")

# Values of flow["first_bad"], which otherwise holds each token's first layer that was not finite.
BAD_EMBEDDING, ALL_FINITE = -1, 2**30


@dataclass(frozen=True)
class CacheSize:
    slots: int
    pages: int
    page_size: int
    dtype: DTypeLike


@dataclass(frozen=True)
class Step:
    sequences: pk.Sequences
    backend: str
    dtype: DTypeLike

    @property
    def options(self) -> dict[str, Any]:
        """For the operators that work row by row."""
        return {"rows": self.sequences.boundaries[-1], "backend": self.backend}

    def project(
        self, x: Float[Array, "tokens *heads inputs"], matrix: nnx.Param, dtype: DTypeLike | None = None
    ) -> Float[Array, "tokens *heads outputs"]:
        return pk.matmul(x, stored(matrix), dtype=dtype, **self.options)

    def norm(
        self, x: Float[Array, "tokens width"], gain: nnx.Param, eps: float, bias: nnx.Param | None = None
    ) -> Float[Array, "tokens width"]:
        return pk.norm(x, stored(gain), None if bias is None else stored(bias), eps=eps, **self.options)


def finite_rows(*arrays: Float[Array, "tokens ..."]) -> Array:
    return jnp.all(jnp.stack([jnp.isfinite(x).reshape(len(x), -1).all(axis=1) for x in arrays]), axis=0)
