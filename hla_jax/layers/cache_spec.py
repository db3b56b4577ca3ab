"""The dimensions of the cache, from which each mixer declares its own arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

import pallas_kernels as pk
from hla_jax.config import IndexerConfig
from hla_jax.layers.weights import Axis
from sharding import partition_spec


@dataclass(frozen=True)
class CacheSpec:
    """In its methods, an axis is a size, or a size and the logical name by which a mesh splits it."""

    slots: int
    pages: int
    page_size: int
    dtype: DTypeLike
    stage: Mesh | None = None
    lanes: int = 1
    """A latent's row is padded to a multiple of this, or a TPU would lay the pool out anew for each call."""

    def kv_pool(self, *row: int | Axis) -> Any:
        """Declares the KV cache that `ForwardBatch.paged_attention` takes: a row for each token."""
        return self.pool(*row)

    def pool(self, *row: int | Axis, tokens_per_row: int = 1) -> Any:
        """Declares pages of rows that always stay on the device."""
        rows = pk.Pooling(tokens_per_row, self.page_size).rows_per_page
        return self._described((self.pages, (rows, "tokens"), *row), self.dtype)

    def state(self, *shape: int | Axis) -> Any:
        """Declares float32 recurrent state of this shape for each sequence."""
        return self._described((self.slots, *shape), jnp.float32)

    def _described(self, axes: tuple[int | Axis, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        shape, names = zip(*(axis if isinstance(axis, tuple) else (axis, None) for axis in axes), strict=True)
        sharding = None if self.stage is None else NamedSharding(self.stage, partition_spec(names))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def page_multiple(indexers: Sequence[IndexerConfig], on_mesh: bool) -> int:
    """Returns what a device's part of a page must be a multiple of, to hold whole selection blocks."""
    groups = [each.blocks.tokens for each in indexers if each.blocks]
    return math.lcm(*groups, *(each.pool.tokens for each in indexers if each.pool and on_mesh))
