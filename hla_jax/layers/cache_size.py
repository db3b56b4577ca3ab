"""The cache's dimensions, from which each layer describes its own arrays."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

import pallas_kernels as pk
from hla_jax.layers.weights import Axis
from sharding import partition_spec


@dataclass(frozen=True)
class CacheSize:
    slots: int
    pages: int
    page_size: int
    dtype: DTypeLike
    stage: Mesh | None = None
    lanes: int = 1
    """A latent's row is padded to a multiple of this, or a TPU would lay the pool out anew for each call."""
    hot_pages: int | None = None
    """With tiers, how many pages' worth of attention's rows the device holds."""

    def pool(self, *row: int | Axis, tokens_per_row: int = 1) -> jax.ShapeDtypeStruct:
        """Pages of such rows. An axis is a size, or a size and a logical name."""
        rows = pk.Pooling(tokens_per_row, self.page_size).rows_per_page
        return self._described((self.pages, (rows, "tokens"), *row), self.dtype)

    def hot_pool(self, *row: int | Axis) -> jax.ShapeDtypeStruct:
        return self._described((self.hot_pages or 0, (self.page_size, "tokens"), *row), self.dtype)

    def state(self, *shape: int | Axis) -> jax.ShapeDtypeStruct:
        """Float32 of this shape for each sequence."""
        return self._described((self.slots, *shape), jnp.float32)

    def _described(self, axes: tuple[int | Axis, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        shape, names = zip(*(axis if isinstance(axis, tuple) else (axis, None) for axis in axes), strict=True)
        sharding = None if self.stage is None else NamedSharding(self.stage, partition_spec(names))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
