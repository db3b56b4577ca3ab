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
from hla_jax.config import IndexerConfig, ModelConfig
from hla_jax.errors import ConfigError
from hla_jax.layers.weights import Axis
from sharding.degrees import Degrees
from sharding.rules import STAGE_AXES, part_counts, partition_spec


@dataclass(frozen=True)
class CacheSpec:
    """The slots and pages of one data-parallel rank. The arrays hold those of all ranks, one after another.

    In its methods, an axis is a size, or a size and the logical name by which a mesh splits it.
    """

    slots: int
    pages: int
    page_size: int
    dtype: DTypeLike
    """That of the pools. With `uint8` (FP8) or `int8`, each is a `ScaledPool`."""
    stage: Mesh | None = None
    lanes: int = 1
    """Latents and scaled rows are padded to a multiple of this, or a TPU would copy the pool in each call."""
    page_axis: str = "tokens"
    """The logical axis that splits the rows of a page. See `page_axis`."""

    def kv_pool(self, *row: int | Axis, split: int = 0) -> Any:
        """Declares the KV cache that `ForwardBatch.paged_attention` takes: a row for each token.

        In 8 bits, the channels before `split` have one scale, and the others a second.
        """
        return self.pool(*row, split=split)

    def pool(self, *row: int | Axis, tokens_per_row: int = 1, split: int = 0) -> Any:
        """Declares pages of rows that always stay on the device."""
        rows = pk.Pooling(tokens_per_row, self.page_size).rows_per_page, self.page_axis
        if not (scaled := self.scaled_dtype(row[-1], split)):
            return self._described(self.pages, (rows, *row), self.dtype)
        return pk.ScaledPool(
            self._described(self.pages, (rows, *row[:-1], scaled.row_bytes), self.dtype), scaled
        )

    def unsplit_pool(self, *row: int | Axis) -> Any:
        """Declares pages of which every device has all rows. The cache must not have 8 bits."""
        return self._described(self.pages, (self.page_size, *row), self.dtype)

    def scaled_dtype(self, width: int | Axis, split: int) -> pk.ScaledDtype | None:
        """Returns the layout of rows of this width, if the cache has 8 bits."""
        if not self._is_scaled:
            return None
        if isinstance(width, tuple):
            if width[1] is not None:
                raise ConfigError(f"cache_bits=8 needs whole rows, but a mixer splits them by {width[1]!r}")
            width = width[0]
        return pk.ScaledDtype(jnp.dtype(self.dtype), width, split).padded_to(self.lanes)

    def in_whole_lanes(self, width: int) -> int:
        """Pads a row's width to `lanes`. A scaled row has its padding after the scales instead."""
        return width if self._is_scaled else width + -width % self.lanes

    def state(self, *shape: int | Axis) -> Any:
        """Declares float32 recurrent state of this shape for each sequence."""
        return self._described(self.slots, shape, jnp.float32)

    def ring(self, rows: int, *row: int | Axis) -> Any:
        """Declares a ring buffer for each sequence. It is state, but in the pools' dtype."""
        return self._described(self.slots, (rows, *row), self.dtype)

    def kda_state(self, *shape: int | Axis, key_heads: int) -> Any:
        """Declares state for `ForwardBatch.gated_kda`, whose one named axis is split over a whole rank.

        Each share of `attn_tp` is padded so that every device has as many key heads. See `HeadShard`.
        """
        shares = self._parts("heads")
        own = key_heads // shares
        padded = (own + -own % self._parts("tokens")) * shares
        axes = ((a[0] // key_heads * padded, "state_heads") if isinstance(a, tuple) else a for a in shape)
        return self.state(*axes)

    @property
    def _is_scaled(self) -> bool:
        return jnp.dtype(self.dtype).itemsize == 1

    def _parts(self, axis: str) -> int:
        return 1 if self.stage is None else part_counts([axis], self.stage.shape)[0]

    def _described(self, count: int, axes: tuple[int | Axis, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        axes = (count * self._parts("batch"), "batch"), *axes
        shape, names = zip(*(axis if isinstance(axis, tuple) else (axis, None) for axis in axes), strict=True)
        sharding = (
            None if self.stage is None else NamedSharding(self.stage, partition_spec(names, STAGE_AXES))
        )
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def page_axis(config: ModelConfig, mesh: Degrees | None) -> str:
    """Returns the logical axis that splits the rows of this model's pages.

    Latents and index keys are split over all of a rank's devices. A cache with heads leaves `attn_tp` to
    those, and so does block-first selection if a block has too few keys for every device to get as many.
    """
    paged = [layer.mixer for layer in config.layers if "attention" in layer.mixer.operators]
    if not (mesh and paged and all(mixer.caches_latents for mixer in paged)):
        return "tokens"
    return "tokens" if any(keys % mesh.rank_devices for keys in keys_in_blocks(config)) else "page_rows"


def keys_in_blocks(config: ModelConfig) -> list[int]:
    """Counts the index keys in one block, for each indexer with block-first selection."""
    return [each.blocks.tokens // each.tokens_per_key for each in config.indexers if each.blocks]


def page_multiple(indexers: Sequence[IndexerConfig], on_mesh: bool) -> int:
    """Returns what a device's part of a page must be a multiple of, to hold whole selection blocks."""
    groups = [each.blocks.tokens for each in indexers if each.blocks]
    return math.lcm(*groups, *(each.pool.tokens for each in indexers if each.pool and on_mesh))
