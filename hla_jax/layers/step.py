"""What every layer is told about the step that it computes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.layers.weights import stored
from pallas_kernels.attention import partial_attention

# The values that pass from phase to phase, by name.
Flow = dict[str, Any]

# Values of flow["first_bad"], which otherwise holds each token's first layer that was not finite.
BAD_IMAGE, BAD_EMBEDDING, ALL_FINITE = -2, -1, 2**30


@dataclass(frozen=True)
class Step:
    """Layers reach the operators through it. This one is for one device; `MeshStep` adds the collectives."""

    sequences: pk.Sequences
    backend: str
    dtype: DTypeLike

    @staticmethod
    def of_rows(used: Int[Array, ""], backend: str, dtype: DTypeLike) -> "Step":
        """One new sequence of so many rows."""
        whole = pk.Sequences.whole(1, 1)
        return Step(whole._replace(boundaries=whole.boundaries * used), backend, dtype)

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

    def look_up(self, table: nnx.Param, ids: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        """An id out of range gives NaN."""
        return stored(table).at[ids].get(mode="fill", wrap_negative_indices=False).astype(jnp.float32)

    def without_padding(self, matrix: nnx.Param) -> nnx.Param:
        """With zeros in the columns that a mesh has added, whatever has been written there since."""
        return matrix

    def summed(self, axis: str, part: Callable[[Array, "Step"], Array], x: Array) -> Array:
        """`part(x, step)`, which works row by row and ends in a sum over a logical axis."""
        return part(x, self)

    def windows(self, x: Array, history: Array) -> tuple[list[Array], Array]:
        return self.sequences.windows(x, history)

    def gated_kda(self, *arrays: Any, **options: Any) -> tuple[Array, pk.KdaState]:
        inputs, weights, state = arrays
        return pk.gated_kda(inputs, weights, state, self.sequences, backend=self.backend, **options)

    def write_rows(self, pool: Array, rows: Array, pooling: pk.Pooling | None = None) -> Array:
        return pk.write_rows(pool, rows, self.sequences, pooling)

    def select(
        self, x: Array, projection: nnx.Param, weights: Array, keys: Array, top_k: int, pooling: pk.Pooling
    ) -> tuple[Array, Array]:
        arrays = x, stored(projection), weights, keys, self.sequences
        return pk.project_and_select(*arrays, top_k=top_k, pooling=pooling, backend=self.backend)

    def best_rows(self, q: Array, weights: Array, keys: Array, top_k: int, pooling: pk.Pooling) -> Array:
        """`select`, for queries that are given."""
        return pk.select(q, weights, keys, self.sequences, top_k=top_k, pooling=pooling, backend=self.backend)

    def attention(self, q: Array, pool: Array, **options: Any) -> Array:
        """The option `runs` says that whole blocks of that size are selected, which kernels read faster."""
        if runs := options.pop("runs", None):
            options |= {"selected": options["selected"][:, ::runs] // runs, "block": runs}
        return pk.attention(q, pool, self.sequences, backend=self.backend, **options)

    def partial_attention(self, q: Array, pool: Array, **options: Any) -> tuple[Array, Array]:
        """With the logarithm of each softmax's denominator."""
        return partial_attention(q, pool, self.sequences, every=1, backend=self.backend, **options)

    def routed_mlp(
        self, x: Array, stacks: list[Any], ids: Array, shares: Array, activation: pk.Activation
    ) -> Array:
        gate, up, down = stacks
        return pk.routed_mlp(x, gate, up, down, ids, shares, activation=activation, **self.options)

    def own_tokens(self, x: Array) -> Array:
        """Of an array with all the step's rows, those that this device computes."""
        return x

    def all_tokens(self, x: Array) -> Array:
        """The reverse."""
        return x

    def all_rows(self, own: int) -> int:
        return own

    def all_heads(self, x: Float[Array, "tokens heads width"]) -> Array:
        return x

    @property
    def all_sequences(self) -> pk.Sequences:
        """Those of the whole step."""
        return self.sequences

    def of_sequences(self, sequences: pk.Sequences, rows: int | None = None) -> "Step":
        """For other sequences over the step's rows, or over so many `rows` that every device has."""
        return Step(sequences, self.backend, self.dtype)

    @property
    def page_holders(self) -> int:
        """The devices over which each page is spread."""
        return 1

    def most_over_pages(self, x: Array) -> Array:
        """The maximum of what those devices have."""
        return x


def between_layers(flow: Flow) -> Flow:
    """The values that outlive their layer."""
    return {name: flow[name] for name in ("stream", "first_bad", "shared_ids", "expert_load") if name in flow}


def finite_rows(*arrays: Float[Array, "tokens ..."]) -> Array:
    return jnp.all(jnp.stack([jnp.isfinite(x).reshape(len(x), -1).all(axis=1) for x in arrays]), axis=0)
