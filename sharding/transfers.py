"""Moves arrays between the host and stages. Every process must make the same calls, in the same order."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from sharding import host_channel
from sharding.mesh import DeviceMesh, plain_mesh

_BLOCK_BYTES, _MAX_KEPT_BYTES = 1 << 16, 16 << 20


def put(array: np.ndarray, stage: Mesh, spec: PartitionSpec | None = None) -> Array:
    """Copies a host array, the same in every process, to a stage's devices. Without `spec`, whole to each."""
    sharding = NamedSharding(stage, PartitionSpec() if spec is None else spec)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__, dtype=array.dtype)


def shards_or_zeros(array: Array, mesh: Mesh) -> list[Array]:
    """Returns the array's shard on each local device of `mesh`, or zeros on one that has none."""
    own = {shard.device: shard.data for shard in array.addressable_shards}
    shape = array.sharding.shard_shape(array.shape)
    zeros = _kept_zeros if math.prod(shape) * array.dtype.itemsize <= _MAX_KEPT_BYTES else _zeros
    return [own[each] if each in own else zeros(shape, array.dtype, each) for each in mesh.local_devices]


def send_to_stage(arrays: Any, spec: PartitionSpec, source: Mesh, target: Mesh) -> Any:
    """Moves arrays between pipeline stages. Each device sends its shard to its counterpart in `target`."""
    sharding = NamedSharding(target, spec)
    if jax.process_count() == 1:
        return jax.device_put(arrays, sharding)
    # Between processes `device_put` is refused. So both stages join in one program, a `ppermute`.
    both, receivers = _pair_mesh(source, target), set(target.local_devices)

    def received(like: Array, sent: Array) -> Array:
        return _assembled(like, sharding, [s.data for s in sent.addressable_shards if s.device in receivers])

    return jax.tree.map(received, arrays, _permute(both)(jax.tree.map(lambda x: _restacked(x, both), arrays)))


def send_to_mesh(arrays: list[Array], source: Mesh, target: Mesh) -> list[Array]:
    """Copies arrays that are whole on each device of `source` to each device of `target`, of any size."""
    whole = NamedSharding(target, PartitionSpec())
    if jax.process_count() == 1:
        return jax.device_put(arrays, whole)
    # As many pairs of devices as there are carry a share each, so that every link between hosts is used.
    lanes = min(source.size, target.size)
    senders, receivers = _first_devices(source, lanes), _first_devices(target, lanes)
    shares = [_restacked(each, senders) for each in _split(source, lanes)(arrays)]
    arrived = send_to_stage(shares, PartitionSpec(senders.axis_names), senders, receivers)
    return _join(target, tuple(each.shape for each in arrays))([_restacked(x, target) for x in arrived])


def gather_to_hosts(mesh: DeviceMesh, array: Array) -> Array:
    """Gathers a stage's array onto one device of every process."""
    own = _gathered_within(mesh, array)
    if len(processes_of(mesh.whole)) == jax.process_count():
        return own
    values = shared_with_all(mesh, own)
    return own if mesh.whole.local_devices else jax.device_put(values)


def fetch(mesh: DeviceMesh, array: Array) -> np.ndarray:
    """Gathers a stage's array into every process's host memory."""
    return start_fetch(mesh, array)()


def start_fetch(mesh: DeviceMesh, array: Array) -> Callable[[], np.ndarray]:
    """Dispatches what `fetch` needs of the devices now, ahead of later work. The result does the waiting."""
    if jax.process_count() == 1:
        return functools.partial(np.asarray, array)
    return functools.partial(shared_with_all, mesh, _gathered_within(mesh, array))


def shared_with_all(mesh: DeviceMesh, array: Any) -> np.ndarray:
    """Copies what each process of the mesh has to the host, also in the others, which give only its shape."""
    members = processes_of(mesh.whole)
    others = [each for each in range(jax.process_count()) if each not in members]
    if jax.process_index() in others:
        data = host_channel.broadcast(b"", members[0], others)
        return np.frombuffer(data, array.dtype).reshape(array.shape)
    values = np.asarray(array)
    if others:
        host_channel.broadcast(values.tobytes(), members[0], others)
    return values


def min_over_processes(number: int) -> int:
    """The minimum of a number over processes, so that they agree on a machine-dependent value."""
    return number if jax.process_count() == 1 else min(map(int, host_channel.all_gather(b"%d" % number)))


def broadcast_bytes(data: bytes, *, by_devices: bool = True) -> bytes:
    """Broadcasts process 0's bytes. A collective notices a lost process at once, but waits for devices."""
    if jax.process_count() == 1:
        return data
    if not by_devices:
        return host_channel.broadcast(data, 0, range(jax.process_count()))
    # In blocks of a fixed size, so that nothing recompiles.
    size = int(multihost_utils.broadcast_one_to_all(np.int32(len(data))))
    padded = np.frombuffer(data[:size].ljust(size + -size % _BLOCK_BYTES), np.int32)
    blocks = map(multihost_utils.broadcast_one_to_all, padded.reshape(-1, _BLOCK_BYTES // 4))
    return b"".join(np.asarray(block).tobytes() for block in blocks)[:size]


def _gathered_within(mesh: DeviceMesh, array: Array) -> Array:
    """Gathers a stage's array onto one device of each process of the mesh. Another gets it back as it is."""
    if not mesh.whole.local_devices:
        return array
    stage = array.sharding.mesh  # type: ignore[attr-defined]
    array = array if array.is_fully_replicated else _gather(stage)(array)
    if processes_of(stage) != processes_of(mesh.whole):
        array = _to_all_stages(mesh.whole)(_restacked(array, mesh.whole))
    return array.addressable_data(0)


@functools.lru_cache(maxsize=256)
def processes_of(mesh: Mesh) -> list[int]:
    """Returns the processes that have a device of the mesh."""
    return sorted({device.process_index for device in mesh.devices.flat})


@functools.lru_cache(maxsize=256)
def _first_devices(mesh: Mesh, count: int) -> Mesh:
    return plain_mesh(mesh.devices.ravel()[:count], ("lane",))


@functools.lru_cache(maxsize=256)
def _split(mesh: Mesh, lanes: int) -> Callable[[list[Array]], list[Array]]:
    """Returns the function that gives each of the first devices its share of whole arrays' values."""

    def own_share(array: Array) -> Array:
        shares = jnp.pad(array.ravel(), (0, -array.size % lanes)).reshape(lanes, -1)
        return lax.dynamic_index_in_dim(shares, lax.axis_index(mesh.axis_names))

    specs: Any = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec(mesh.axis_names)}
    return jax.jit(jax.shard_map(lambda x: list(map(own_share, x)), mesh=mesh, check_vma=False, **specs))


@functools.lru_cache(maxsize=256)
def _join(mesh: Mesh, shapes: tuple[tuple[int, ...], ...]) -> Callable[[list[Array]], list[Array]]:
    """Reverses `_split`."""

    def whole(share: Array, shape: tuple[int, ...]) -> Array:
        return lax.all_gather(share, mesh.axis_names).ravel()[: math.prod(shape)].reshape(shape)

    specs: Any = {"in_specs": PartitionSpec(mesh.axis_names), "out_specs": PartitionSpec()}
    return jax.jit(jax.shard_map(lambda x: list(map(whole, x, shapes)), mesh=mesh, check_vma=False, **specs))


@functools.lru_cache(maxsize=256)
def _pair_mesh(source: Mesh, target: Mesh) -> Mesh:
    return plain_mesh(np.stack([source.devices.ravel(), target.devices.ravel()]), ("side", "place"))


def _restacked(array: Array, mesh: Mesh) -> Array:
    """Concatenates the shards of the devices of `mesh` without copying. One that has none gives zeros."""
    shape = array.sharding.shard_shape(array.shape)
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    parts = shards_or_zeros(array, mesh)
    return _assembled(jax.ShapeDtypeStruct((mesh.size * shape[0], *shape[1:]), array.dtype), sharding, parts)


def _zeros(shape: tuple[int, ...], dtype: Any, device: Any) -> Array:
    return jnp.zeros(shape, dtype, device=device)


_kept_zeros = functools.lru_cache(maxsize=128)(_zeros)  # so that a decode step need not dispatch them


def _assembled(like: Any, sharding: NamedSharding, parts: list[Array]) -> Array:
    return jax.make_array_from_single_device_arrays(like.shape, sharding, parts, dtype=like.dtype)


@functools.lru_cache(maxsize=256)
def _permute(both: Mesh) -> Callable[[Any], Any]:
    each = PartitionSpec(both.axis_names)
    send = functools.partial(lax.ppermute, axis_name="side", perm=[(0, 1)])
    return jax.jit(jax.shard_map(send, mesh=both, in_specs=each, out_specs=each, check_vma=False))


@functools.lru_cache(maxsize=256)
def _to_all_stages(whole: Mesh) -> Callable[[Array], Array]:
    """Returns the function that spreads one stage's shards in one dispatch. The other stages add zeros."""

    def spread(shard: Array) -> Array:
        return lax.psum(shard, "pp").astype(shard.dtype)

    specs: Any = {"in_specs": PartitionSpec(whole.axis_names), "out_specs": PartitionSpec()}
    return jax.jit(jax.shard_map(spread, mesh=whole, check_vma=False, **specs))


@functools.lru_cache(maxsize=256)
def _gather(stage: Mesh) -> Callable[[Array], Array]:
    return jax.jit(lambda array: array, out_shardings=NamedSharding(stage, PartitionSpec()))
