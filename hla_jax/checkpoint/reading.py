"""Reads weights straight into the buffers that JAX then uses."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from hla_jax.checkpoint.assembly import fill
from hla_jax.checkpoint.planning import PlannedWeight
from hla_jax.checkpoint.progress import Advance, progress_bar
from hla_jax.checkpoint.regions import Box, box_of, shape_of

_ALIGNMENT = 64  # on a CPU, JAX adopts a buffer with this alignment and copies any other
_BATCH_BYTES = 64 << 20
_READERS = 4

Place = Callable[[PlannedWeight], jax.ShapeDtypeStruct]


class _Slice(NamedTuple):
    weight: PlannedWeight
    box: Box
    devices: list[Any]  # this process's devices that hold it; None is the default device

    @property
    def size(self) -> int:
        return math.prod(shape_of(self.box)) * self.weight.dtype.itemsize


def read_weights(plan: Sequence[PlannedWeight], progress: bool | None, place: Place | None = None) -> None:
    """Fills the planned weights. By default, only a large checkpoint shows a progress bar.

    `place` gives a weight's sharding, and its shape on the devices, which zeros may pad at the end of
    any axis. This process reads only the slices of its own devices.
    """
    places = [place(weight) if place else None for weight in plan]
    by_weight = [_slices(weight, placed) for weight, placed in zip(plan, places, strict=True)]
    slices = [each for group in by_weight for each in group]
    readers = ThreadPoolExecutor(_READERS)
    try:
        with progress_bar("Loading weights", sum(each.size for each in slices), progress) as advance:
            batches = list(readers.map(lambda batch: _read(batch, advance), _batches(slices)))
    finally:
        readers.shutdown(cancel_futures=True)
    arrays = (array for batch in batches for array in batch)
    for weight, placed, group in zip(plan, places, by_weight, strict=True):
        local = [next(arrays) for each in group for _ in each.devices]
        weight.variable.set_value(
            jax.make_array_from_single_device_arrays(placed.shape, placed.sharding, local, dtype=weight.dtype)
            if placed is not None
            else local[0]
        )


def _slices(weight: PlannedWeight, placed: jax.ShapeDtypeStruct | None) -> list[_Slice]:
    if placed is None:
        return [_Slice(weight, box_of((), weight.variable.get_value().shape), [None])]
    holders: dict[Box, list[Any]] = {}
    for device, index in placed.sharding.addressable_devices_indices_map(placed.shape).items():
        holders.setdefault(box_of(index, placed.shape), []).append(device)
    return [_Slice(weight, box, devices) for box, devices in holders.items()]


def _batches(slices: Sequence[_Slice]) -> Iterator[Sequence[_Slice]]:
    start = size = 0
    for end, each in enumerate(slices, 1):
        size += each.size
        if size >= _BATCH_BYTES or end == len(slices):
            yield slices[start:end]
            start, size = end, 0


def _read(batch: Sequence[_Slice], advance: Advance) -> list[jax.Array]:
    """Returns an array for each device of each slice."""
    buffers, devices = [], []
    for each in batch:
        fill(buffer := aligned_empty(shape_of(each.box), each.weight.dtype), each.box, each.weight)
        buffers += [buffer] * len(each.devices)
        devices += each.devices
        advance(each.size)
    return jax.block_until_ready(jax.device_put(buffers, devices))


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)
