"""Measures and reserves the cache's arrays. Their shapes are compiled in, so they never grow."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from hla_jax import memory
from hla_jax.cache.size import CacheSize
from hla_jax.layers.draft_model import DraftModel
from hla_jax.layers.model import Model
from pallas_kernels.backends import TILED, row_multiple
from pallas_kernels.pages import reserve
from pallas_kernels.tiles.access import BEYOND_BYTE_OFFSETS
from sharding.mesh import DeviceMesh
from sharding.transfers import min_over_processes


def shard_bytes(shapes: Any) -> int:
    """Returns the bytes of one shard of each of these arrays, summed."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape) if array.sharding else array.shape)
        * array.dtype.itemsize
        for array in jax.tree.leaves(shapes)
    )


def bytes_on_a_device(model: Model, shapes: Any) -> Int[np.ndarray, " stages"]:
    """Returns the bytes of these arrays on one device of each pipeline stage."""
    stages = model.stage_contexts(split=False)
    held = np.zeros(len(stages), np.int64)
    for array in jax.tree.leaves(shapes):
        there = [not s.devices or s.devices.devices.flat[0] in array.sharding.device_set for s in stages]
        held[there] += shard_bytes(array)
    return held


def pages_in_reach(pages: int, one_page: Any, backend: str) -> int:
    """Returns the most pages, up to `pages`, with which the backend's kernels can read every 8-bit pool.

    `one_page` describes a cache of one page. A pool that is out of their reach takes the `xla` form.
    """
    of_bytes = (pool for pool in jax.tree.leaves(one_page) if pool.dtype.itemsize == 1 and backend in TILED)
    for page in sorted(map(shard_bytes, of_bytes)):
        if pages * page in BEYOND_BYTE_OFFSETS:
            pages = (BEYOND_BYTE_OFFSETS.start - 1) // page
    return pages


def free_bytes(mesh: DeviceMesh | None) -> int:
    """Returns the free bytes of the fullest device. All processes get the same figure, and decide alike."""
    if not mesh:
        return memory.device_bytes()
    free = memory.device_bytes(devices := mesh.whole.local_devices)
    if jax.default_backend() == "cpu" and devices and jax.process_index() in mesh.shared_processes:
        free //= 2  # the devices of both meshes use the host's memory
    return min_over_processes(free)


def pool_dtype(dtype: str, backend: str) -> DTypeLike:
    if dtype != "bfloat16":
        return jnp.float32
    # On a CPU, XLA copies a BF16 pool to write one row.
    as_bits = backend not in ("ascend", "gpu", "tpu") and jax.default_backend() == "cpu"
    return jnp.uint16 if as_bits else jnp.bfloat16


def draft_cache_size(model: Model, size: CacheSize) -> CacheSize:
    """A draft has the target's slots and pages, but all on the device, and never in 8 bits."""
    return dataclasses.replace(size, dtype=pool_dtype(model.dtype, model.backend), hot_pages=None)


def describe_cache(model: Model, size: CacheSize, draft: DraftModel | None = None) -> list[Any]:
    """Returns the shapes of each layer's cache. The layers of a draft come after the model's."""
    spec = dataclasses.replace(draft_cache_size(model, size), lanes=row_multiple(model.backend))
    on_last_stage = model.stage_contexts(split=False)[-1].cache_spec(spec)
    return [*model.describe_cache(size), *(draft.describe_cache(on_last_stage) if draft else ())]


def reserve_cache(model: Model, size: CacheSize, draft: DraftModel | None = None) -> list[Any]:
    return jax.tree.map(
        lambda shape: model.programs.get(_reserver, shape)(), describe_cache(model, size, draft)
    )


def _reserver(shape: jax.ShapeDtypeStruct) -> Callable[[], Array]:
    sharding: Any = shape.sharding
    if not sharding:
        return jax.jit(lambda: reserve(shape.shape, shape.dtype))
    own = functools.partial(reserve, sharding.shard_shape(shape.shape), shape.dtype)
    make = jax.shard_map(
        lambda: own(), mesh=sharding.mesh, in_specs=(), out_specs=sharding.spec, check_vma=False
    )
    return jax.jit(make, out_shardings=sharding)
