"""Moves arrays between the host and stages. Every process must make the same calls, in the same order."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from sharding.mesh import DeviceMesh, plain_mesh

_BLOCK_BYTES = 1 << 16


def put(array: np.ndarray, stage: Mesh) -> Array:
    """Replicates a host array, which must be the same in every process, on a stage's devices."""
    whole = NamedSharding(stage, PartitionSpec())
    return jax.make_array_from_callback(array.shape, whole, lambda _: array, dtype=array.dtype)


def send_to_stage(arrays: Any, spec: PartitionSpec, source: Mesh, target: Mesh) -> Any:
    """Moves arrays between pipeline stages. Each device sends its shard to its counterpart in `target`."""
    sharding = NamedSharding(target, spec)
    if jax.process_count() == 1:
        return jax.device_put(arrays, sharding)
    # Between processes `device_put` is refused. So both stages join in one program, a `ppermute`.
    both, receivers = _pair_mesh(source, target), set(target.local_devices)

    def received(like: Array, sent: Array) -> Array:
        return _assembled(like, sharding, [s.data for s in sent.addressable_shards if s.device in receivers])

    return jax.tree.map(received, arrays, _permute(both)(jax.tree.map(lambda x: _stacked(x, both), arrays)))


def gather_to_hosts(mesh: DeviceMesh, array: Array) -> Array:
    """Gathers a stage's array onto one device of every process."""
    stage = array.sharding.mesh  # type: ignore[attr-defined]
    array = array if array.is_fully_replicated else _gather(stage)(array)
    if jax.process_count() > 1 and len({d.process_index for d in stage.devices.flat}) < jax.process_count():
        whole = PartitionSpec()
        copies = [array if to == stage else send_to_stage(array, whole, stage, to) for to in mesh.stages]
        array = next(copy for copy in copies if copy.addressable_shards)
    return array.addressable_data(0)


def fetch(mesh: DeviceMesh, array: Array) -> np.ndarray:
    """Gathers a stage's array into every process's host memory."""
    return np.asarray(array if jax.process_count() == 1 else gather_to_hosts(mesh, array))


def min_over_processes(number: int) -> int:
    """The minimum over processes of a number below 2**62, so that they agree on a machine-dependent value."""
    if jax.process_count() == 1:
        return number
    halves = multihost_utils.process_allgather(np.array(divmod(number, 2**31), np.int32))
    return min(int(high) * 2**31 + int(low) for high, low in halves)


def broadcast_bytes(data: bytes) -> bytes:
    """Broadcasts process 0's bytes, in blocks of a fixed size so that nothing recompiles."""
    if jax.process_count() == 1:
        return data
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    padded = np.frombuffer(data[:size].ljust(size + -size % _BLOCK_BYTES), np.int32)
    blocks = map(multihost_utils.broadcast_one_to_all, padded.reshape(-1, _BLOCK_BYTES // 4))
    return b"".join(np.asarray(block).tobytes() for block in blocks)[:size]


@functools.lru_cache(maxsize=256)
def _pair_mesh(source: Mesh, target: Mesh) -> Mesh:
    return plain_mesh(np.stack([source.devices.ravel(), target.devices.ravel()]), ("side", "place"))


def _stacked(array: Array, both: Mesh) -> Array:
    """Concatenates the senders' shards, and a shard of zeros for each receiver, without copying."""
    shape = array.sharding.shard_shape(array.shape)
    sharding = NamedSharding(both, PartitionSpec(both.axis_names))
    own = {shard.device: shard.data for shard in array.addressable_shards}
    parts = [
        own[device] if device in own else jnp.zeros(shape, array.dtype, device=device)
        for device in both.local_devices
    ]
    return _assembled(jax.ShapeDtypeStruct((both.size * shape[0], *shape[1:]), array.dtype), sharding, parts)


def _assembled(like: Any, sharding: NamedSharding, parts: list[Array]) -> Array:
    return jax.make_array_from_single_device_arrays(like.shape, sharding, parts, dtype=like.dtype)


@functools.lru_cache(maxsize=256)
def _permute(both: Mesh) -> Callable[[Any], Any]:
    each = PartitionSpec(both.axis_names)
    send = functools.partial(lax.ppermute, axis_name="side", perm=[(0, 1)])
    return jax.jit(jax.shard_map(send, mesh=both, in_specs=each, out_specs=each, check_vma=False))


@functools.lru_cache(maxsize=256)
def _gather(stage: Mesh) -> Callable[[Array], Array]:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(stage, PartitionSpec()))
