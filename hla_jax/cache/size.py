"""The size of the engine's cache, which may keep only part of the KV cache on the device."""

import dataclasses
from typing import Any

import jax

from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.weights import Axis


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HotRows:
    """Stands in for a KV pool that has tiers: a buffer of rows in no order, which the pager fills."""

    pool: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pool.shape

    @property
    def dtype(self) -> Any:
        return self.pool.dtype


@dataclasses.dataclass(frozen=True)
class CacheSize(CacheSpec):
    hot_pages: int | None = None
    """With tiers, how many pages' worth of the KV cache the device holds."""

    def kv_pool(self, *row: int | Axis, split: int = 0) -> Any:
        if self.hot_pages is None:
            return self.pool(*row, split=split)
        return HotRows(self.hot_pool(*row, split=split))

    def hot_pool(self, *row: int | Axis, split: int) -> Any:
        return dataclasses.replace(self, pages=self.hot_pages or 0).pool(*row, split=split)
