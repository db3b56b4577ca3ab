"""Sizes the KV cache and its tiers. Shapes are compiled in, so this is done once."""

import dataclasses
import math
import shutil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hla_jax import memory
from hla_jax.cache.layout import parts_of
from hla_jax.cache.pools import bytes_on_a_device, free_bytes, pool_dtype
from hla_jax.cache.size import CacheSize
from hla_jax.cache.tiers.cold_pages import Tiers
from hla_jax.cache.tiers.disk_pages import prepared_folder
from hla_jax.cache.tiers.low_rank import factor_bytes
from hla_jax.engine.options import EngineConfig
from hla_jax.errors import CapacityError, ConfigError
from hla_jax.layers.model import Model
from pallas_kernels.backends import row_multiple
from pallas_kernels.pages import reserving_is_free
from sharding.transfers import min_over_processes

_SMALL_POOL, _MAX_SNAPSHOT_BYTES = 256 << 20, 4 << 30


class CachePlan(NamedTuple):
    size: CacheSize
    tiers: Tiers | None
    snapshot_bytes: int

    @property
    def tokens_by_tier(self) -> tuple[int, int, int]:
        """The tokens of capacity that the device, the host and the disk each add."""
        size = self.size
        device = (size.hot_pages or size.pages) * size.page_size
        in_memory = (self.tiers.host_pages if self.tiers else size.pages) * size.page_size
        return device, in_memory - device, size.pages * size.page_size - in_memory


def plan_cache(model: Model, options: EngineConfig, weights: Any) -> CachePlan:
    """Plans the cache that fits beside `weights`, which are shapes and not yet loaded."""
    ranks = model.mesh.degrees.dp if model.mesh else 1
    slots, page_size = -(-options.max_sequences // ranks), model.page_tokens(options.page_size)
    dtype = jnp.uint8 if options.cache_bits else pool_dtype(model.dtype, model.backend)
    empty = CacheSize(0, 0, page_size, dtype, hot_pages=0 if options.has_tiers else None)

    def on_a_device(size: CacheSize = empty, **counts: Any) -> np.ndarray:
        return bytes_on_a_device(model, model.describe_cache(dataclasses.replace(size, **counts)))

    weight_bytes, free = bytes_on_a_device(model, weights), free_bytes(model.mesh)
    where = f", on a device of the mesh {model.mesh}" if model.mesh else ""
    memory.require_room(f"the model's weights{where}", int(weight_bytes.max()), free)
    fixed = weight_bytes + on_a_device(slots=slots)
    usable = min(slots * -(-model.config.max_positions // page_size), (2**31 - 1) // page_size)
    # The other half is for activations, snapshots, and whatever else the process does. Tiers need some too.
    budget = (free - fixed) // (8 if options.has_tiers else 2)
    if jax.default_backend() == "cpu" and not reserving_is_free():
        budget = np.minimum(budget, np.maximum(_SMALL_POOL, weight_bytes // 10))
    if options.device_tokens is None:
        pages = _pages_within(usable, budget, on_a_device(pages=1, hot_pages=None))
    else:
        pages = -(-options.device_tokens // (ranks * page_size))

    size, tiers = dataclasses.replace(empty, slots=slots, pages=pages), None
    if options.has_tiers:
        with_keys = _pages_within(usable, (free - fixed) // 4, on_a_device(pages=1))
        size, tiers = _with_tiers(model, options, dataclasses.replace(size, hot_pages=pages), with_keys)
    keys = f", with index keys for {size.pages * page_size:,}" * bool(tiers)
    needed = weight_bytes.astype(object) + on_a_device(size)
    memory.require_room(
        f"the weights, the state of {ranks * slots:,} sequences and a cache of "
        f"{ranks * pages * page_size:,} tokens{keys}{where}",
        int(needed.max()),
        free,
        "lower max_sequences or device_tokens" + ", host_tokens or disk_tokens" * bool(tiers),
    )
    spare = int(free - needed.max()) // 8 * (model.mesh.degrees.devices if model.mesh else 1)
    snapshots = (
        min(ranks * _MAX_SNAPSHOT_BYTES, spare) if options.snapshot_bytes is None else options.snapshot_bytes
    )
    return CachePlan(size, tiers, snapshots)


def _pages_within(most: int, budget: np.ndarray, page: np.ndarray) -> int:
    fitting = (_rounded_down(int(room // each)) for room, each in zip(budget, page, strict=True) if each)
    return max(1, min([most, *fitting]))


def _rounded_down(count: int) -> int:
    """Rounds down to a power of two, so that the next run has the same shapes and finds them compiled."""
    return 1 << max(1, count).bit_length() - 1


def _with_tiers(
    model: Model, options: EngineConfig, size: CacheSize, max_pages: int
) -> tuple[CacheSize, Tiers]:
    """`max_pages` bounds a disk tier whose size is not given."""
    page = _cold_page_bytes(model, size, options.cold_rank)
    on_device = size.pages * size.page_size
    in_memory = pages = size.pages + -(-options.host_tokens // size.page_size)
    what = f"a host tier of {options.host_tokens:,} tokens, and a copy of the device's {on_device:,}"
    free = min_over_processes(memory.host_bytes()) if model.mesh else memory.host_bytes()
    memory.require_room(what, in_memory * page, free, "lower host_tokens")
    folder = None if options.disk_dir is None else prepared_folder(options.disk_dir)
    if folder:
        free = shutil.disk_usage(folder).free
        free = min_over_processes(free) if model.mesh else free
        if options.disk_tokens is None:
            pages = max(pages, min(max_pages, _rounded_down(free // 2 // max(1, page))))
        elif (pages := pages + -(-options.disk_tokens // size.page_size)) * page > free:
            raise CapacityError(
                f"not enough disk space in {folder} for a cache of {pages * size.page_size:,} tokens: "
                f"{memory.format_bytes(pages * page)} needed, {memory.format_bytes(free)} free; "
                "lower disk_tokens"
            )
    if (tokens := pages * size.page_size) >= 2**31:
        raise ConfigError(f"the tiers add up to {tokens:,} tokens, past the limit of {2**31 - 1:,}")
    by_importance = options.eviction == "importance"
    tiers = Tiers(in_memory, folder, by_importance, bool(options.prefetch), options.cold_rank)
    return dataclasses.replace(size, pages=pages), tiers


def _cold_page_bytes(model: Model, size: CacheSize, rank: int | None) -> int:
    """Returns the bytes of one offloaded page, summed over all layers."""
    total, lanes = 0, row_multiple(model.backend)
    for part in (part for parts in parts_of(model, size) for part in parts if part.hot):
        shape = size.page_size, *part.shape[:-1], part.shape[-1] + -part.shape[-1] % lanes
        whole = math.prod(shape) * np.dtype(size.dtype).itemsize
        if rank and factor_bytes(shape, size.dtype, rank) >= whole:
            most = (whole - 1) // factor_bytes(shape, size.dtype, 1)
            raise ConfigError(
                f"cold_rank={rank} saves no memory; for pages of {size.page_size} tokens the most is {most}"
            )
        total += factor_bytes(shape, size.dtype, rank) if rank else whole
    return total
