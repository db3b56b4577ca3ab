"""Gathers from and scatters into the cache's arrays, in place and on each device's own shard."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from hla_jax.layers.stage import BY_RANK, StageContext
from pallas_kernels.lookup import put_slots, take_slots
from sharding import transfers

Index = Int[np.ndarray, " count"]


def take(stage: StageContext, rank: int, arrays: Sequence[Array], index: Index) -> list[Array]:
    """Gathers slots or pages of a data-parallel rank. The results are on that rank's devices alone."""
    gather = stage.programs.get(_compiled, _take, stage, specs_of(stage, arrays))
    return [_of_rank(stage, rank, each) for each in gather(list(arrays), _index(stage, rank, index), None)]


def put(
    stage: StageContext, rank: int, arrays: Sequence[Array], index: Index, values: Sequence[Array]
) -> list[Array]:
    """Reverses `take`. The arrays are donated. An index past the end of a rank's share is skipped."""
    specs = specs_of(stage, arrays)
    scatter = stage.programs.get(_compiled, _put, stage, specs, specs)
    return scatter(list(arrays), _index(stage, rank, index), [_on_all_ranks(stage, each) for each in values])


def fetch(stage: StageContext, rank: int, values: Array) -> np.ndarray:
    """Copies a result of `take` to the host of every process."""
    if jax.process_count() == 1:
        return np.asarray(values)
    return np.split(stage.fetch(_on_all_ranks(stage, values)), stage.ranks)[rank]


def sharded_like(stage: StageContext, rank: int, array: Any, values: np.ndarray) -> Array:
    """Copies slots or pages of `array` from the host, laid out as `take` gives them."""
    if not stage.mesh:
        return jnp.asarray(values)
    return transfers.put(values, stage.mesh.ranks[stage.index][rank], *specs_of(stage, [array]))


def _index(stage: StageContext, rank: int, index: Index) -> Any:
    """Gives the other ranks an index past their end."""
    by_rank = np.full((stage.ranks, len(index)), np.iinfo(np.int32).max, np.int32)
    by_rank[rank] = index
    return stage.put_by_rank(by_rank.ravel()) if stage.mesh else by_rank[0]


def _of_rank(stage: StageContext, rank: int, array: Any) -> Array:
    if not stage.mesh or stage.ranks == 1:
        return array
    sharding = NamedSharding(stage.mesh.ranks[stage.index][rank], array.sharding.spec)
    shards = [shard.data for shard in array.addressable_shards if shard.device in sharding.device_set]
    shape = len(array) // stage.ranks, *array.shape[1:]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=array.dtype)


def _on_all_ranks(stage: StageContext, array: Any) -> Array:
    """Reverses `_of_rank`, with zeros on the other ranks."""
    if not stage.devices or stage.ranks == 1:
        return array
    shape, shards = (
        (len(array) * stage.ranks, *array.shape[1:]),
        transfers.shards_or_zeros(array, stage.devices),
    )
    sharding = NamedSharding(stage.devices, array.sharding.spec)
    return jax.make_array_from_single_device_arrays(shape, sharding, shards, dtype=array.dtype)


def _take(backend: str, arrays: list[Array], index: Array, _: None) -> list[Array]:
    return [take_slots(array, index, backend=backend) for array in arrays]


def _put(backend: str, arrays: list[Array], index: Array, values: list[Array]) -> list[Array]:
    return [put_slots(array, index, new, backend=backend) for array, new in zip(arrays, values, strict=True)]


def specs_of(stage: StageContext, arrays: Any) -> tuple[PartitionSpec, ...]:
    """Returns how the mesh splits each leaf of `arrays`, or nothing on one device."""
    return tuple(array.sharding.spec for array in jax.tree.leaves(arrays)) if stage.mesh else ()


def _compiled(
    move: Callable[..., list[Array]], stage: StageContext, specs: tuple[PartitionSpec, ...], values: Any = ()
) -> Callable[..., list[Array]]:
    own, donated = functools.partial(move, stage.backend), () if move is _take else (0,)
    if not stage.devices:
        return jax.jit(own, donate_argnums=donated)
    given = list(specs), BY_RANK, list(values) or None
    on_each = jax.shard_map(own, mesh=stage.devices, in_specs=given, out_specs=list(specs), check_vma=False)
    shardings = [NamedSharding(stage.devices, spec) for spec in specs]
    return jax.jit(on_each, donate_argnums=donated, out_shardings=shardings)
