"""KDA across devices. In its scan, each reduces its tokens to a map S -> M S + B, and maps are composed."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

import pallas_kernels as pk
from pallas_kernels.arithmetic import einsum
from pallas_kernels.kda import gates, validate_args
from sharding import collectives
from sharding.errors import MeshError
from sharding.head_shard import HeadShard
from sharding.rules import Axes
from sharding.sequence_shard import SequenceShard


def kda(
    q: Float[Array, "tokens heads key"],
    k: Float[Array, "tokens heads key"],
    v: Float[Array, "tokens heads value"],
    log_decay: Float[Array, "tokens heads key"],
    beta: Float[Array, "tokens heads"],
    backend: str = "auto",
    *,
    mesh: Mesh,
    axis: str = "sp",
    boundaries: ArrayLike | list[int] | None = None,
    initial_state: Float[Array, "sequences heads key value"] | None = None,
) -> tuple[Float[Array, "tokens heads value"], Float[Array, "sequences heads key value"]]:
    """`pallas_kernels.kda`, with the tokens split along an axis of `mesh`. It is differentiable.

    There may be any number of tokens, and a sequence may cross any number of devices.
    """
    if axis not in mesh.shape:
        raise MeshError(f"the mesh has no axis {axis!r}; it has {', '.join(map(str, mesh.shape))}")
    edges, states = validate_args(q, k, v, log_decay, beta, boundaries, initial_state)
    if not len(q):
        return jnp.asarray(v), states
    return _on_mesh(mesh, axis, backend, (q, k, v, log_decay, beta), edges, states)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_mesh(
    mesh: Mesh, axis: str, backend: str, inputs: tuple[Array, ...], edges: Array, states: Array
) -> tuple[Array, Array]:
    def on_device(inputs: tuple[Array, ...], edges: Array, states: Array) -> tuple[Array, Array]:
        unused = edges[1:]
        shard = SequenceShard(pk.Sequences(edges, unused, unused, unused[:, None]), len(inputs[0]), (axis,))
        out, finals = _recurrence(shard, backend, inputs, states)
        return out, jnp.where(_state_mask(jnp.diff(edges) > 0), shard.from_last_rows(finals), states)

    tokens, split, whole = len(inputs[0]), PartitionSpec(axis), PartitionSpec()
    padded = tuple(jnp.pad(x, [(0, -tokens % mesh.shape[axis])] + [(0, 0)] * (x.ndim - 1)) for x in inputs)
    specs: Any = {"in_specs": (split, whole, whole), "out_specs": (split, whole)}
    arrays = _reshard(padded, mesh, split), *_reshard((edges, states), mesh, whole)
    out, finals = jax.shard_map(on_device, mesh=mesh, check_vma=False, **specs)(*arrays)
    return out if len(out) == tokens else _reshard(out, mesh, whole)[:tokens], finals


def _reshard(arrays: Any, mesh: Mesh, spec: PartitionSpec) -> Any:
    """Reshards on a mesh with explicit axes, where JAX does not do so by itself."""
    return jax.sharding.reshard(arrays, NamedSharding(mesh, spec)) if mesh.explicit_axes else arrays


def gated_kda(
    on_own_heads: Callable[..., tuple[Array, pk.KdaState]],
    shard: SequenceShard,
    heads: HeadShard,
    inputs: pk.KdaInputs,
    weights: pk.KdaWeights,
    state: pk.KdaState,
    *,
    backend: str,
    **options: Any,
) -> tuple[Float[Array, "rows heads value"], pk.KdaState]:
    """Runs `pallas_kernels.gated_kda` inside `shard_map`, for the tokens of `shard` and the state of `heads`.

    Activations go to the state, which stays where it is. Only a lone sequence that crosses the devices takes
    the scan, whose traffic does not grow with its tokens. Otherwise `on_own_heads` runs the operator on
    all tokens of this device's heads. It must take their part of the weights.
    """

    def scan(q: Array, k: Array, v: Array, decay: Array, beta: Array, _: Array, states: Array) -> Any:
        q, k, v = (x.astype(inputs.v.dtype) for x in (q, k, v))
        return _recurrence(shard, backend, (q, k, v, decay, beta), states)

    if shard.splits_one_sequence:
        return with_gates(scan, shard, heads, inputs, weights, state, **options)
    inputs = pk.KdaInputs._make(
        heads.own(x, 1) if shard.is_whole else heads.from_token_shards(x) for x in inputs
    )
    out, state = on_own_heads(inputs, weights, state, heads=heads, **options)
    return heads.gathered(out, 1) if shard.is_whole else heads.to_token_shards(out), state


def with_gates(
    recurrence: Callable[..., tuple[Array, Array]],
    shard: SequenceShard,
    heads: HeadShard,
    inputs: pk.KdaInputs,
    weights: pk.KdaWeights,
    state: pk.KdaState,
    **options: Any,
) -> tuple[Float[Array, "rows heads value"], pk.KdaState]:
    """Runs `gates.with_gates` on this device's tokens, with all heads of the step's states gathered."""
    step, head_axes = shard.step, (1, 2)
    whole = pk.KdaState._make(
        heads.gathered(step.load(x), axis) for x, axis in zip(state, head_axes, strict=True)
    )
    in_order = dataclasses.replace(shard, step=step._replace(slots=jnp.arange(len(step.slots))))
    out, whole = gates.with_gates(recurrence, inputs, weights, whole, in_order, **options)
    return out, pk.KdaState._make(map(step.save, state, map(heads.own, whole, head_axes)))


def _recurrence(
    shard: SequenceShard, backend: str, inputs: tuple[Array, ...], states: Array
) -> tuple[Array, Array]:
    """Returns the shard's output, and each sequence's state after its last row in the shard.

    Only the sequence that enters from the previous device lacks its state. The recurrence is linear in
    that state, so it runs from zeros for B, and from the identity with no values for M.
    """
    q, k, v, decay, beta = inputs
    enters, leaves = shard.crossing(shard.start), shard.crossing(shard.start + shard.rows)
    known = jnp.where(_state_mask(enters), 0, states)
    out, finals = pk.kda(q, k, v, decay, beta, backend, boundaries=shard.boundaries, initial_state=known)

    entered = jnp.sum(jnp.where(enters, shard.boundaries[1:], 0))
    identity = jnp.broadcast_to(jnp.eye(q.shape[2], dtype=jnp.float32), (1, *q.shape[1:], q.shape[2]))
    start: Any = {"boundaries": entered * jnp.arange(2), "initial_state": identity}
    reads, (matrix,) = pk.kda(q, k, jnp.zeros(q.shape, v.dtype), decay, beta, backend, **start)

    offset = jnp.sum(jnp.where(_state_mask(leaves), finals, 0), axis=0)
    incoming = _incoming(matrix, offset, jnp.any(enters & leaves), shard.axes)
    # Selected, not multiplied by zero, so that one sequence's NaN cannot reach another.
    is_entered = (jnp.arange(shard.rows) < entered)[:, None, None]
    out = jnp.where(is_entered, out + einsum("thk,hkv->thv", reads, incoming), out).astype(v.dtype)
    return out, jnp.where(_state_mask(enters), finals + einsum("hjk,hkv->hjv", matrix, incoming), finals)


def _incoming(
    matrix: Float[Array, "heads key key"],
    offset: Float[Array, "heads key value"],
    passes_through: Bool[Array, ""],
    axes: Axes,
) -> Float[Array, "heads key value"]:
    """The previous device's final state, by a prefix scan: each round doubles the devices a map covers."""
    for distance in (1 << n for n in range(max(collectives.size(axes) - 2, 0).bit_length())):
        earlier = collectives.from_earlier((matrix, offset, passes_through.astype(jnp.int32)), axes, distance)
        offset = jnp.where(passes_through, einsum("hjk,hkv->hjv", matrix, earlier[1]) + offset, offset)
        matrix, passes_through = einsum("hij,hjk->hik", matrix, earlier[0]), passes_through & (earlier[2] > 0)
    return collectives.from_earlier(offset, axes)


def _state_mask(flags: Bool[Array, " sequences"]) -> Bool[Array, "sequences 1 1 1"]:
    return flags[:, None, None, None]
