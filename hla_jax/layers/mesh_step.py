"""A step as one device of a mesh sees it, inside `shard_map`. Arrays are that device's parts."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.layers.step import Step
from hla_jax.layers.weights import metadata, stored
from sharding import LOGICAL_AXES, collectives, experts, recurrence
from sharding.pages import SpreadPages
from sharding.rules import Axes
from sharding.sequence_shard import SequenceShard

_TOKENS, _HEADS, _EXPERTS = (LOGICAL_AXES[name] for name in ("tokens", "heads", "experts"))


@dataclasses.dataclass(frozen=True)
class MeshStep(Step):
    shard: SequenceShard
    """Without axes if the step is not split, and every device has all its tokens."""

    def project(
        self, x: Array, matrix: nnx.Param, dtype: DTypeLike | None = None, bias: nnx.Param | None = None
    ) -> Array:
        if bias is not None:
            return super().project(x, matrix, dtype, bias)
        known = metadata(matrix)
        outputs, inputs = known["logical_axes"][-2:]
        if inputs == "heads":
            if known.get("kept_whole"):
                x = _among_zeros(x, _HEADS)
            out = self.summed("heads", lambda x, step: step.project(x, matrix, jnp.float32), x)
            return out.astype(dtype or x.dtype)
        out = super().project(x, matrix, dtype)
        if outputs in ("joined", "vocab"):
            return collectives.all_gather(out, LOGICAL_AXES[outputs], -1)[..., : known["unpadded_shape"][-2]]
        return collectives.own_part(out, _HEADS, -1) if known.get("kept_whole") else out

    def look_up(self, table: nnx.Param, ids: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        first = collectives.index(LOGICAL_AXES["vocab"]) * len(stored(table))

        def own_rows(ids: Array, step: Step) -> Array:
            rows = stored(table).at[ids - first].get(mode="fill", fill_value=0, wrap_negative_indices=False)
            return rows.astype(jnp.float32)

        known = (ids >= 0) & (ids < metadata(table)["unpadded_shape"][0])
        return jnp.where(known[:, None], self.summed("vocab", own_rows, ids), jnp.nan)

    def without_padding(self, matrix: nnx.Param) -> Any:
        real = metadata(matrix)["unpadded_shape"][1]
        if not isinstance(matrix, nnx.Param) or real == metadata(matrix)["placed_shape"][1]:
            return matrix
        own = stored(matrix).shape[1]
        column = collectives.index(LOGICAL_AXES[metadata(matrix)["logical_axes"][1]]) * own + jnp.arange(own)
        return matrix.replace(jnp.where(column < real, stored(matrix), 0))

    def summed(self, axis: str, part: Callable[[Array, Step], Array], x: Array) -> Array:
        inner, outer = _apart(LOGICAL_AXES[axis], _TOKENS)
        if not self.shard.axes:
            return collectives.all_reduce(self._on_rows(part)(x, self._used), inner, outer)
        if collectives.size(outer) == 1:
            own = collectives.scattered_product(self._on_rows(part), x, self._used, inner)
            return collectives.all_gather(own, inner)
        # Devices that have different tokens share this weight, so their tokens go round.
        used = self.shard.step.boundaries[-1] - self.shard.start + collectives.index(outer) * len(x)
        out = collectives.gathered_product(self._on_rows(part), x, used, outer)
        return collectives.psum(collectives.psum_scatter(out, outer), inner)

    def windows(self, x: Array, history: Array) -> tuple[list[Array], Array]:
        return self.shard.windows(x, history)

    def gated_kda(self, *arrays: Any, **options: Any) -> tuple[Array, pk.KdaState]:
        return recurrence.gated_kda(self.shard, *arrays, backend=self.backend, **options)

    def write_rows(self, pool: Array, rows: Array, pooling: pk.Pooling | None = None) -> Array:
        return self._pages.write_rows(pool, rows, pooling.tokens if pooling else 1)

    def select(
        self, x: Array, projection: nnx.Param, weights: Array, keys: Array, top_k: int, pooling: pk.Pooling
    ) -> tuple[Array, Array]:
        if collectives.size(_TOKENS + _HEADS) == 1:
            return super().select(x, projection, weights, keys, top_k, pooling)
        q = lax.stop_gradient(self.project(x, projection)).reshape(*weights.shape, -1)
        return self.best_rows(q, weights, keys, top_k, pooling), q

    def best_rows(self, q: Array, weights: Array, keys: Array, top_k: int, pooling: pk.Pooling) -> Array:
        options: Any = {"top_k": top_k, "tokens_per_row": pooling.tokens, "copies": _HEADS}
        return self._pages.select(q, weights, keys, **options)

    def attention(self, q: Array, pool: Array, **options: Any) -> Array:
        if collectives.size(_TOKENS) == 1:
            return super().attention(q, pool, **options)
        options.pop("runs", None)  # a block is spread over the devices
        return self._pages.attention(q, pool, **options)

    def partial_attention(self, q: Array, pool: Array, **options: Any) -> tuple[Array, Array]:
        return self._pages.partial_attention(q, pool, **options)

    def routed_mlp(
        self, x: Array, stacks: list[Any], ids: Array, shares: Array, activation: pk.Activation
    ) -> Array:
        each = stacks[0].shape[0]

        def own(x: Array, ids: Array, shares: Array, rows: Array | None = None) -> Array:
            gate, up, down = stacks
            options: Any = {"activation": activation, "rows": rows, "backend": self.backend}
            return pk.routed_mlp(x, gate, up, down, ids, shares, **options)

        if not self.shard.axes or collectives.size(_EXPERTS) == 1:
            out = own(x, experts.own_experts(ids, each, collectives.index(_EXPERTS)), shares, self._used)
            return collectives.all_reduce(out.astype(jnp.float32), *_apart(_EXPERTS, _TOKENS)).astype(x.dtype)
        # Devices that split heads have the same tokens, so each sends a share of them.
        x, ids, shares = (collectives.own_part(part, _HEADS) for part in (x, ids, shares))
        used = self._used - collectives.index(_HEADS) * len(x)
        out = experts.dispatched(own, x, ids, shares, used, each, _EXPERTS)
        return collectives.all_gather(out.astype(x.dtype), _HEADS)

    def expert_load(self, ids: Int[Array, "tokens picks"], each: int) -> Int[Array, " devices"]:
        """What this device's tokens give each device of the stage to compute."""
        return experts.load_of_devices(ids, self._used, each, collectives.size(_EXPERTS))

    def own_tokens(self, x: Array) -> Array:
        return collectives.own_part(x, self.shard.axes)

    def all_tokens(self, x: Array) -> Array:
        return collectives.all_gather(x, self.shard.axes)

    def all_rows(self, own: int) -> int:
        return own * collectives.size(self.shard.axes)

    def all_heads(self, x: Array) -> Array:
        return collectives.all_gather(x, _HEADS, 1)

    @property
    def all_sequences(self) -> pk.Sequences:
        return self.shard.step

    def of_sequences(self, sequences: pk.Sequences, rows: int | None = None) -> Step:
        shard = (
            SequenceShard(sequences, rows, ()) if rows else dataclasses.replace(self.shard, step=sequences)
        )
        return MeshStep(shard.sequences, self.backend, self.dtype, shard)

    @property
    def page_holders(self) -> int:
        return collectives.size(_TOKENS)

    def most_over_pages(self, x: Array) -> Array:
        return collectives.all_gather(x[None], _TOKENS).max(axis=0)

    def total_of_tokens(self, x: Array) -> Array:
        return collectives.psum(x, self.shard.axes)

    @property
    def _used(self) -> Array:
        return self.sequences.boundaries[-1]

    @property
    def _pages(self) -> SpreadPages:
        return SpreadPages(self.shard, _TOKENS, self.backend)

    def _on_rows(self, part: Callable[[Array, Step], Array]) -> collectives.Product:
        return lambda x, used: part(x, Step.of_rows(used, self.backend, self.dtype))


def _apart(axes: Axes, others: Axes) -> tuple[Axes, Axes]:
    """Those that are not among the `others`, and those that are."""
    return tuple(a for a in axes if a not in others), tuple(a for a in axes if a in others)


def _among_zeros(x: Array, axes: Axes) -> Array:
    """This device's columns in their place among all."""
    whole = jnp.zeros((len(x), x.shape[1] * collectives.size(axes)), x.dtype)
    return lax.dynamic_update_slice_in_dim(whole, x, collectives.index(axes) * x.shape[1], 1)
