"""Gathers from and scatters into the cache's arrays, in place and on each device's own shard."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int

from hla_jax.layers.stage import StageContext
from sharding import LOGICAL_AXES, collectives

Index = Int[np.ndarray, " count"]


def take(stage: StageContext, arrays: Sequence[Array], index: Index) -> list[Array]:
    gather = stage.programs.get(_compiled, _take, stage, _specs(stage, arrays))
    return gather(list(arrays), stage.replicated_args(np.int32(index)), None)


def put(stage: StageContext, arrays: Sequence[Array], index: Index, values: Sequence[Array]) -> list[Array]:
    """Scatters `values` into the arrays, which are donated. An index past their end is skipped."""
    specs = _specs(stage, arrays)
    scatter = stage.programs.get(_compiled, _put, stage, specs, specs)
    return scatter(list(arrays), stage.replicated_args(np.int32(index)), list(values))


def put_rows(stage: StageContext, pool: Array, places: Index, rows: np.ndarray) -> Array:
    """Writes rows into a pool that is one sequence with its pages in order. Place -1 is skipped."""
    specs = _specs(stage, [pool])
    by_row = specs and (PartitionSpec(None, *specs[0][2:]),)
    values = from_host(stage, rows, by_row[0]) if by_row else rows
    scatter = stage.programs.get(_compiled, _put_rows, stage, specs, by_row)
    return scatter([pool], stage.replicated_args(np.int32(places)), [values])[0]


def sharded_like(stage: StageContext, array: Array, values: np.ndarray) -> Array:
    return from_host(stage, values, _specs(stage, [array])[0]) if stage.mesh else jnp.asarray(values)


def from_host(stage: StageContext, values: np.ndarray, spec: PartitionSpec) -> Array:
    assert stage.devices
    sharding = NamedSharding(stage.devices, spec)
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__, dtype=values.dtype)


def _take(stage: StageContext, arrays: list[Array], index: Array, _: None) -> list[Array]:
    return [array.at[index].get(mode="clip") for array in arrays]


def _put(stage: StageContext, arrays: list[Array], index: Array, values: list[Array]) -> list[Array]:
    return [array.at[index].set(new, mode="drop") for array, new in zip(arrays, values, strict=True)]


def _put_rows(stage: StageContext, pools: list[Array], places: Array, rows: list[Array]) -> list[Array]:
    axes, (pool,) = LOGICAL_AXES["tokens"] if stage.mesh else (), pools
    own, holder = jnp.divmod(places, collectives.size(axes))
    page = jnp.where((places >= 0) & (holder == collectives.index(axes)), own // pool.shape[1], len(pool))
    return [pool.at[page, own % pool.shape[1]].set(rows[0], mode="drop")]


def _specs(stage: StageContext, arrays: Sequence[Any]) -> tuple[PartitionSpec, ...]:
    return tuple(array.sharding.spec for array in arrays) if stage.mesh else ()


def _compiled(
    move: Callable[..., list[Array]], stage: StageContext, specs: tuple[PartitionSpec, ...], values: Any = ()
) -> Callable[..., list[Array]]:
    own, donated = functools.partial(move, stage), () if move is _take else (0,)
    if not stage.devices:
        return jax.jit(own, donate_argnums=donated)
    given = list(specs), PartitionSpec(), list(values) or None
    on_each = jax.shard_map(own, mesh=stage.devices, in_specs=given, out_specs=list(specs), check_vma=False)
    shardings = [NamedSharding(stage.devices, spec) for spec in specs]
    return jax.jit(on_each, donate_argnums=donated, out_shardings=shardings)
