"""Runs programs without collectives on those devices of a pipeline stage that this process has."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from hla_jax.layers.stage import PER_DEVICE, StageContext
from sharding.mesh import plain_mesh

_EACH = PartitionSpec("local")


class LocalDevices:
    """No other process takes part, so each may run as many of these programs as its own data need.

    A local array is the devices' arrays concatenated along the first axis. Without a mesh it is any array.
    """

    def __init__(self, stage: StageContext) -> None:
        self.stage, self.devices = stage, stage.devices.local_devices if stage.devices else None
        self.count = 1 if self.devices is None else len(self.devices)
        self._mesh = plain_mesh(np.array(self.devices), ("local",)) if self.devices else None

    def view(self, array: Array) -> Array:
        """Returns this process's shards of an array of the stage as a local array, without copying."""
        if not self._mesh:
            return array
        shards = [shard.data for shard in array.addressable_shards]
        return _joined(shards[0], shards, NamedSharding(self._mesh, _EACH))

    def on_stage(self, array: Array) -> Array:
        """Reverses `view`, for an array that is laid out as `PER_DEVICE`."""
        if not self.stage.devices:
            return array
        shards = [shard.data for shard in array.addressable_shards]
        return _joined(shards[0], shards, NamedSharding(self.stage.devices, PER_DEVICE))

    def elsewhere(self, shard: Any) -> Array:
        """Stands for `on_stage` in a process that has none of the stage's devices, given a shard's shape."""
        assert self.stage.devices
        return _joined(shard, [], NamedSharding(self.stage.devices, PER_DEVICE))

    def fetch(self, array: Array, number: int) -> np.ndarray:
        """Copies the shard of one of the devices to the host."""
        if not self.devices:
            return np.asarray(array)
        return next(np.asarray(s.data) for s in array.addressable_shards if s.device == self.devices[number])

    def put(self, values: np.ndarray) -> Any:
        """Prepares `values[n]` for device `n`. One device takes host arrays as they are, which is quicker."""
        if not self._mesh:
            return values[0]
        return jax.device_put(values.reshape(-1, *values.shape[2:]), NamedSharding(self._mesh, _EACH))

    def jit(self, function: Callable[..., Any], *static: Hashable, donates: bool = False) -> Any:
        """Returns `function(*static, ...)` for each device's arrays. It may consume the first of them."""
        return self.stage.programs.get(_compiled, function, static, self._mesh, donates)


def _joined(shard: Any, shards: list[Array], sharding: NamedSharding) -> Array:
    shape = sharding.num_devices * shard.shape[0], *shard.shape[1:]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=shard.dtype)


def _compiled(function: Callable[..., Any], static: tuple[Any, ...], mesh: Mesh | None, donates: bool) -> Any:
    own, donated = functools.partial(function, *static), (0,) if donates else ()
    if not mesh:
        return jax.jit(own, donate_argnums=donated)
    on_each = jax.shard_map(own, mesh=mesh, in_specs=_EACH, out_specs=_EACH, check_vma=False)
    return jax.jit(on_each, donate_argnums=donated, out_shardings=NamedSharding(mesh, _EACH))
