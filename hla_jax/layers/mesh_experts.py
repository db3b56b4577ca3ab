"""Routed experts as one device of a mesh sees them. They are spread over all the devices of a stage."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.layers.experts import sum_of_experts
from hla_jax.layers.weights import Weight, format_of
from sharding import LOGICAL_AXES, collectives, experts
from sharding.rules import RANK_AXES
from sharding.sequence_shard import SequenceShard

_BATCH, _TOKENS, _HEADS, _EXPERTS = (LOGICAL_AXES[name] for name in ("batch", "tokens", "heads", "experts"))

Stacks = tuple[Weight, Weight, Weight]


class ExpertCopies(NamedTuple):
    """The redundant experts of one layer. They belong to the engine, and are no part of the model."""

    stacks: Any
    """For the gate, up and down stacks, arrays like their leaves, with the spare places as the first axis."""
    table: Any
    """A `CopyTable`."""


@dataclasses.dataclass
class MeshExperts:
    """Runs the routed experts of one layer, and counts what this device computes."""

    ragged: bool = False
    """Whether the platform has `ragged_all_to_all`."""
    copies: ExpertCopies | None = None
    originals: Stacks | None = None
    """The stacks that were copied. A layer that runs any others gets no copies."""
    load: Int[Array, " places"] | None = None
    """Set by `routed_mlp`: the tokens that each of this device's experts has computed, and then each copy."""

    def routed_mlp(
        self,
        shard: SequenceShard,
        x: Float[Array, "tokens inner"],
        stacks: Stacks,
        ids: Int[Array, "tokens active"],
        weights: Float[Array, "tokens active"],
        activation: pk.Activation,
        backend: str,
    ) -> Float[Array, "tokens inner"]:
        """Computes `ForwardBatch.routed_mlp` for the tokens of `shard`."""
        places, used = format_of(stacks[0]).shape[0], shard.boundaries[-1]
        copies = self.copies if self.originals and all(map(operator.is_, stacks, self.originals)) else None
        own = functools.partial(_own_sum, stacks, copies, activation=activation, backend=backend)
        if copies:
            sequences, positions = shard.sequences.locate(len(x))
            sequences += collectives.index(_BATCH) * len(shard.boundaries)
            ids = copies.table.places(ids, positions, sequences, places)
            places += copies.table.experts.shape[1]

        if collectives.size(_EXPERTS) == 1 or not (shard.axes or collectives.size(_BATCH) > 1):
            ids = experts.local_experts(ids, places, collectives.index(_EXPERTS))
            self.load = experts.expert_loads(ids, used, places)
            return collectives.all_reduce(own(x, ids, weights, used).astype(jnp.float32), _HEADS, _TOKENS)

        # Devices that have the same tokens each send a share of them.
        tokens, alike = len(x), collectives.without(RANK_AXES, shard.axes)
        x, ids, weights = (
            collectives.local_shard(collectives.padded(part, collectives.size(alike)), alike)
            for part in (x, ids, weights)
        )
        used -= collectives.index(alike) * len(x)
        out, self.load = experts.dispatch_and_combine(
            own, x, ids, weights, used, places, _EXPERTS, ragged=self.ragged
        )
        return collectives.all_gather(out.astype(x.dtype), alike)[:tokens].astype(jnp.float32)


def _own_sum(
    stacks: Stacks,
    copies: ExpertCopies | None,
    x: Array,
    places: Array,
    weights: Array,
    rows: Any,
    **options: Any,
) -> Float[Array, "tokens inner"]:
    """Sums this device's experts and its copies. Joining their stacks would copy the weights."""
    if not copies:
        return sum_of_experts(x, stacks, places, weights, rows=rows, **options)
    each = format_of(stacks[0]).shape[0]
    spares: Any = tuple(map(jax.tree.unflatten, map(jax.tree.structure, stacks), copies.stacks))
    own, copied = (
        sum_of_experts(x, held, ids, weights, rows=rows, dtype=jnp.float32, **options)
        for held, ids in (
            (stacks, jnp.where(places < each, places, -1)),
            (spares, jnp.where(places < each, -1, places - each)),
        )
    )
    return (own + copied).astype(x.dtype)
