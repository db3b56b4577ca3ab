"""Gathers a slice of a sharded array on the first process's host."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from hla_jax.checkpoint.regions import Box, box_of, overlap, within
from sharding import transfers
from sharding.mesh import plain_mesh


def gather(target: np.ndarray, array: Any, box: Box) -> None:
    """Copies `array[box]` into `target`. Every process calls this, but only the first gets all values.

    It goes shard by shard, since XLA would answer a slice of a sharded array by gathering all of it.
    """
    if not isinstance(array, jax.Array):
        target[...] = array[within(box, box_of((), array.shape))]
        return
    holders: dict[Box, Any] = {}
    places: Any = array.sharding.devices_indices_map(array.shape)
    for device in sorted(places, key=_rank):
        holders.setdefault(box_of(places[device], array.shape), device)
    for held, device in holders.items():
        if part := overlap(held, box):
            values = _slice_on(device, array, within(part, held))
            if device.process_index and isinstance(array.sharding, NamedSharding):  # else each has a copy
                values = _send_to_first(values, device)
            target[within(part, box)] = values


def _rank(device: Any) -> tuple[int, int]:
    return device.process_index, device.id


def _slice_on(device: Any, array: jax.Array, index: tuple[slice, ...]) -> np.ndarray:
    """Reads a slice of one device's shard, or returns zeros if the device is another process's."""
    shape = tuple(at.stop - at.start for at in index)
    for data in (shard.data for shard in array.addressable_shards if shard.device == device):
        if device.platform == "cpu":  # a view, where XLA would compile, and copy a BF16 shard whole
            return np.asarray(data)[index]
        return np.asarray(jax.lax.dynamic_slice(data, [at.start for at in index], shape))
    return np.zeros(shape, array.dtype)


def _send_to_first(values: np.ndarray, holder: Any) -> np.ndarray:
    """Sends values to the first process as bytes, so that nothing rounds them."""
    source = plain_mesh(np.array([holder]), ("one",))
    first = plain_mesh(np.array([min(jax.devices(), key=_rank)]), ("one",))
    sent = transfers.put(np.ascontiguousarray(values).reshape(-1).view(np.uint8), source)
    received = jax.block_until_ready(transfers.send_to_stage(sent, PartitionSpec(), source, first))
    return values if jax.process_index() else np.asarray(received).view(values.dtype).reshape(values.shape)
