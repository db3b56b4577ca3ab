"""Sizes the KV cache and its tiers. Shapes are compiled in, so this is done once."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from hla_jax import memory
from hla_jax.cache.pools import bytes_on_a_device, describe_cache, free_bytes, pages_in_reach
from hla_jax.cache.size import CacheSize
from hla_jax.cache.tiers.cold_pages import Tiers
from hla_jax.engine.options import EngineConfig, pool_dtype_for
from hla_jax.engine.redundant_experts import describe_spares
from hla_jax.engine.speculation.settings import Speculation
from hla_jax.engine.tier_sizing import rounded_down, with_tiers
from hla_jax.layers.draft_model import DraftModel
from hla_jax.layers.model import Model
from pallas_kernels.pages import reserving_is_free

_SMALL_POOL, _MAX_SNAPSHOT_BYTES = 256 << 20, 4 << 30


class CachePlan(NamedTuple):
    size: CacheSize
    tiers: Tiers | None
    snapshot_bytes: int

    @property
    def tokens_by_tier(self) -> tuple[int, int, int]:
        """The tokens that the device, the host and the disk each add to the capacity of one rank."""
        size = self.size
        device = (size.hot_pages or size.pages) * size.page_size
        in_memory = (self.tiers.host_pages if self.tiers else size.pages) * size.page_size
        return device, in_memory - device, size.pages * size.page_size - in_memory


def plan_cache(
    model: Model, options: EngineConfig, weights: Any, speculation: Speculation | None = None
) -> CachePlan:
    """Plans the cache that fits beside `weights`, which are shapes and not yet loaded."""
    ranks, draft = model.mesh.degrees.dp if model.mesh else 1, speculation.module if speculation else None
    slots, page_size = -(-options.max_sequences // ranks), model.page_tokens(options.page_size)
    dtype = pool_dtype_for(options, model.dtype, model.backend)
    empty = CacheSize(0, 0, page_size, dtype, hot_pages=0 if options.has_tiers else None)

    def on_a_device(size: CacheSize = empty, **counts: Any) -> np.ndarray:
        return bytes_on_a_device(model, describe_cache(model, dataclasses.replace(size, **counts), draft))

    weights = weights, describe_spares(model, options, weights)
    weight_bytes, free = bytes_on_a_device(model, weights), free_bytes(model.mesh)
    if model.mesh and len(weight_bytes) > 1 and (draft or model.config.tied_head):
        weight_bytes[-1] += _embedding_bytes(model)  # the last stage has a copy
    where = f", on a device of the mesh {model.mesh}" if model.mesh else ""
    copies = " and redundant_experts" * bool(weights[1])
    memory.require_room(f"the model's weights{copies}{where}", int(weight_bytes.max()), free)
    fixed = weight_bytes + on_a_device(slots=slots)
    # The other half is for activations, snapshots, and whatever else the process does. Tiers need some too.
    budget = (free - fixed) // (8 if options.has_tiers else 2)
    if jax.default_backend() == "cpu" and not reserving_is_free():
        budget = np.minimum(budget, np.maximum(_SMALL_POOL, weight_bytes // 10))
    if options.device_tokens is None:
        pages = _pages_within(budget, model, draft, dataclasses.replace(empty, hot_pages=None), slots)
    else:
        pages = -(-options.device_tokens // (ranks * page_size))

    size, tiers = dataclasses.replace(empty, slots=slots, pages=pages), None
    if options.has_tiers:
        with_keys = _pages_within((free - fixed) // 4, model, draft, empty, slots)
        size, tiers = with_tiers(model, options, dataclasses.replace(size, hot_pages=pages), with_keys)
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


def _embedding_bytes(model: Model) -> int:
    """Counts one device's part of the embedding table."""
    assert model.mesh
    table = model.embedding.get_value()
    return table.size * table.dtype.itemsize // model.mesh.parts("vocab")


def _pages_within(
    budget: np.ndarray, model: Model, draft: DraftModel | None, empty: CacheSize, slots: int
) -> int:
    """Chooses the pages for `slots` sequences, within each stage's `budget` of bytes."""
    one_page = describe_cache(model, dataclasses.replace(empty, pages=1), draft)
    stages = zip(budget, bytes_on_a_device(model, one_page), strict=True)
    fitting = (rounded_down(int(room // page)) for room, page in stages if page)
    longest = -(-model.config.max_positions // empty.page_size)
    pages = max(1, min(slots * longest, (2**31 - 1) // empty.page_size, *fitting))
    # Faster kernels are worth a smaller cache, but not a shorter context.
    in_reach = pages_in_reach(pages, one_page, model.backend)
    return in_reach if in_reach >= longest else pages
