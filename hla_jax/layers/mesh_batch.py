"""A batch as one device of a mesh sees it, inside `shard_map`. Arrays are that device's shards."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.mesh_experts import MeshExperts
from hla_jax.layers.weights import Weight, metadata, operand
from pallas_kernels.lookup import look_up
from pallas_kernels.pages import Pool
from sharding import LOGICAL_AXES, collectives
from sharding.head_shard import HeadShard
from sharding.pages import ShardedPages
from sharding.recurrence import gated_kda, with_gates
from sharding.rules import Axes
from sharding.sequence_shard import SequenceShard

_TOKENS, _HEADS = LOGICAL_AXES["tokens"], LOGICAL_AXES["heads"]


@dataclasses.dataclass
class MeshBatch(ForwardBatch):
    shard: SequenceShard
    """This device's tokens. It has no axes if the step is not split, and every device has its rank's."""
    page_axes: Axes = _TOKENS
    """The axes over which the rows of each page are spread."""
    experts: MeshExperts = dataclasses.field(default_factory=MeshExperts, kw_only=True)
    """The routed experts of the layer that is running."""

    def linear(
        self, x: Array, matrix: Weight, dtype: DTypeLike | None = None, bias: Weight | None = None
    ) -> Array:
        if bias is not None:
            return super().linear(x, matrix, dtype, bias)
        known = metadata(matrix)
        outputs, inputs = known["logical_axes"][-2:]
        if inputs == "heads":  # row-parallel
            if known.get("kept_whole"):
                x = _among_zeros(x, _HEADS)
            out = self._summed("heads", lambda x, local: local.linear(x, matrix, jnp.float32), x)
            return out.astype(dtype or x.dtype)
        out = super().linear(x, matrix, dtype)
        if outputs in ("joined", "vocab"):
            return collectives.all_gather(out, LOGICAL_AXES[outputs], -1)[..., : known["unpadded_shape"][-2]]
        return collectives.local_shard(out, _HEADS, -1) if known.get("kept_whole") else out

    def gated_mlp(self, x: Array, matrices: tuple[Weight, Weight, Weight], *rest: Any, **named: Any) -> Array:
        matrices = *matrices[:2], _without_padding(matrices[2])
        return self._summed("mlp", lambda x, local: local.gated_mlp(x, matrices, *rest, **named), x)

    def routed_mlp(
        self,
        x: Array,
        stacks: tuple[Weight, Weight, Weight],
        ids: Array,
        weights: Array,
        activation: pk.Activation,
    ) -> Array:
        return self.experts.routed_mlp(self.shard, x, stacks, ids, weights, activation, self.backend)

    def embed(self, table: Weight, ids: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        first = collectives.index(LOGICAL_AXES["vocab"]) * len(operand(table))

        def own_rows(ids: Array, local: ForwardBatch) -> Array:
            return look_up(
                operand(table), ids - first, zero_unknown=True, dtype=jnp.float32, backend=self.backend
            )

        known = (ids >= 0) & (ids < metadata(table)["unpadded_shape"][0])
        return jnp.where(known[:, None], self._summed("vocab", own_rows, ids), jnp.nan)

    def gated_kda(self, inputs: pk.KdaInputs, *arrays: Any, **options: Any) -> tuple[Array, pk.KdaState]:
        shards = self.shard, HeadShard(inputs.q.shape[1], _TOKENS)
        return gated_kda(super().gated_kda, *shards, inputs, *arrays, backend=self.backend, **options)

    def unfused_kda(
        self, recurrence: Callable[..., Any], inputs: pk.KdaInputs, *arrays: Any, **options: Any
    ) -> tuple[Array, pk.KdaState]:
        heads = HeadShard(inputs.q.shape[1], _TOKENS)
        return with_gates(recurrence, self.shard, heads, inputs, *arrays, **options)

    def windows(self, x: Array, history: Array) -> tuple[list[Array], Array]:
        if self.shard.splits_one_sequence:
            return self.shard.windows(x, history)
        # Every device advances every history, so that none is sent.
        delayed, history = super().windows(self.all_tokens(x), history)
        return list(map(self.own_tokens, delayed)), history

    def attention(self, q: Array, pool: Pool, block: int = 1, **options: Any) -> Array:
        if self.page_shards == 1:
            return super().attention(q, pool, block, **options)
        return self.pages.attention(q, pool, **options)  # a block is spread over the devices

    def partial_attention(self, q: Array, pool: Pool, **options: Any) -> tuple[Array, Array]:
        return self.pages.partial_attention(q, pool, **options)

    def write_rows(self, pool: Pool, rows: Array, pooling: pk.Pooling | None = None) -> Pool:
        return self.pages.write_rows(pool, rows, pooling.tokens if pooling else 1)

    def select(self, q: Array, weights: Array, keys: Pool, top_k: int, pooling: pk.Pooling) -> Array:
        return self.pages.select(q, weights, keys, top_k=top_k, tokens_per_row=pooling.tokens)

    def own_tokens(self, x: Array) -> Array:
        return collectives.local_shard(x, self.shard.axes)

    def all_tokens(self, x: Array) -> Array:
        return collectives.all_gather(x, self.shard.axes)

    def all_heads(self, x: Array) -> Array:
        return collectives.all_gather(x, _HEADS, 1)

    def own_heads(self, x: Array) -> Array:
        return collectives.local_shard(x, _HEADS, 1)

    @property
    def all_sequences(self) -> pk.Sequences:
        return self.shard.step

    @property
    def token_shards(self) -> int:
        return collectives.size(self.shard.axes)

    @property
    def pages(self) -> ShardedPages:
        return ShardedPages(self.shard, self.page_axes, self.backend, _HEADS)

    @property
    def page_shards(self) -> int:
        return collectives.size(self.page_axes)

    def max_over_page_shards(self, x: Array) -> Array:
        return collectives.all_gather(x[None], self.page_axes).max(axis=0)

    def join_page_shards(self, x: Array) -> Array:
        return collectives.all_gather(x[:, :, None], self.page_axes, 2).reshape(len(x), -1, x.shape[2])

    def with_sequences(self, sequences: pk.Sequences, rows: int | None = None) -> ForwardBatch:
        shard = (
            SequenceShard(sequences, rows, ()) if rows else dataclasses.replace(self.shard, step=sequences)
        )
        return MeshBatch(
            shard.sequences, self.backend, self.dtype, shard, self.page_axes, experts=self.experts
        )

    @property
    def _fuses_projections(self) -> bool:
        return False  # each has collectives of its own

    @property
    def _fuses_selection(self) -> bool:
        return collectives.size(_TOKENS + _HEADS) == 1

    @property
    def _used(self) -> Array:
        return self.sequences.boundaries[-1]

    def _summed(self, axis: str, part: Callable[[Array, ForwardBatch], Array], x: Array) -> Array:
        """Sums `part`, which works row by row on one device, over the devices that split a logical axis."""

        def product(x: Array, used: Array) -> Array:
            return part(x, ForwardBatch.of_rows(used, self.backend, self.dtype))

        inner = collectives.without(LOGICAL_AXES[axis], _TOKENS)
        outer = collectives.without(LOGICAL_AXES[axis], inner)
        if not self.shard.axes:
            return collectives.all_reduce(product(x, self._used), inner, outer)
        if collectives.size(outer) == 1:
            return collectives.all_gather(collectives.scattered_product(product, x, self._used, inner), inner)
        # Devices that have different tokens share this weight, so their tokens go round.
        used = self.shard.step.boundaries[-1] - self.shard.start + collectives.index(outer) * len(x)
        out = collectives.gathered_product(product, x, used, outer)
        return collectives.psum(collectives.psum_scatter(out, outer), inner)


def _without_padding(matrix: Weight) -> Weight:
    """Zeroes the columns that the mesh has added to a `Param`, since an optimiser may have written there."""
    known = metadata(matrix)
    real = known["unpadded_shape"][1]
    if not isinstance(matrix, nnx.Param) or real == known["placed_shape"][1]:
        return matrix
    own = operand(matrix).shape[1]
    column = collectives.index(LOGICAL_AXES[known["logical_axes"][1]]) * own + jnp.arange(own)
    return matrix.replace(jnp.where(column < real, operand(matrix), 0))


def _among_zeros(x: Array, axes: Axes) -> Array:
    """Puts this device's columns in their place in a full-width array of zeros."""
    whole = jnp.zeros((len(x), x.shape[1] * collectives.size(axes)), x.dtype)
    return lax.dynamic_update_slice_in_dim(whole, x, collectives.index(axes) * x.shape[1], 1)
