"""What every layer is told about the step that it computes."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

import pallas_kernels as pk
from hla_jax.layers.weights import stored

# The values that pass from phase to phase, by name.
Flow = dict[str, Any]

# Values of flow["first_bad"], which otherwise holds each token's first layer that was not finite.
BAD_IMAGE, BAD_EMBEDDING, ALL_FINITE = -2, -1, 2**30


@dataclass(frozen=True)
class CacheSize:
    slots: int
    pages: int
    page_size: int
    dtype: DTypeLike

    def pool(self, *row: int) -> jax.ShapeDtypeStruct:
        """Pages with such a row for each token."""
        return jax.ShapeDtypeStruct((self.pages, self.page_size, *row), self.dtype)

    def state(self, *shape: int) -> jax.ShapeDtypeStruct:
        """Float32 of this shape for each sequence."""
        return jax.ShapeDtypeStruct((self.slots, *shape), jnp.float32)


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
        self,
        x: Float[Array, "tokens *heads inputs"],
        matrix: nnx.Param,
        dtype: DTypeLike | None = None,
        bias: nnx.Param | None = None,
    ) -> Float[Array, "tokens *heads outputs"]:
        if bias is None:
            return pk.matmul(x, stored(matrix), dtype=dtype, **self.options)
        return (self.project(x, matrix, jnp.float32) + stored(bias)).astype(dtype or x.dtype)

    def norm(
        self,
        x: Float[Array, "tokens *heads width"],
        gain: nnx.Param,
        eps: float,
        bias: nnx.Param | None = None,
        offset: float = 0.0,
    ) -> Float[Array, "tokens *heads width"]:
        """`offset` is added to the gain."""
        factors = stored(gain).astype(jnp.float32) + offset if offset else stored(gain)
        flat, shift = x.reshape(-1, x.shape[-1]), None if bias is None else stored(bias)
        rows = self.sequences.boundaries[-1] * (len(flat) // len(x))
        return pk.norm(flat, factors, shift, eps=eps, rows=rows, backend=self.backend).reshape(x.shape)


def between_layers(flow: Flow) -> Flow:
    """The values that outlive their layer."""
    return {name: flow[name] for name in ("stream", "first_bad", "shared_ids") if name in flow}


def rounded(product: Array) -> Array:
    """The same value, before a sum. XLA would fuse the two for some numbers of tokens, and not for others."""
    return jnp.where(jnp.isnan(product), jnp.nan, product)


def narrow_sigmoid(x: Array) -> Array:
    """For a few values per token. On whole vectors, since XLA's code for a shorter one rounds differently."""
    padded = jax.lax.optimization_barrier(jnp.pad(x.ravel(), (0, -x.size % 64)))
    return jax.lax.optimization_barrier(jax.nn.sigmoid(padded))[: x.size].reshape(x.shape)


def ordered_sum(x: Array, axis: int) -> Array:
    """Keeps the axis. Added one by one: XLA orders a reduction differently for each number of tokens."""
    return functools.reduce(operator.add, jnp.split(rounded(x), x.shape[axis], axis))


def finite_rows(*arrays: Float[Array, "tokens ..."]) -> Array:
    return jnp.all(jnp.stack([jnp.isfinite(x).reshape(len(x), -1).all(axis=1) for x in arrays]), axis=0)
