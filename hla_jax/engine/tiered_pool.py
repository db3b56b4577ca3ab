"""One layer's offloaded KV pool, as one process has it: its devices' buffers, and the tiers below them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from hla_jax.cache.size import HotRows
from hla_jax.cache.tiers.cold_pages import Rows, Tiers
from hla_jax.cache.tiers.counts import TierCounts
from hla_jax.cache.tiers.layer import TieredLayer
from hla_jax.cache.tiers.shares import Share, shares_of
from hla_jax.engine import moves
from hla_jax.engine.local_devices import LocalDevices
from hla_jax.layers.stage import StageContext
from pallas_kernels.pages import Pool, array_of

_UPLOAD_ROWS = (64, 256, 1024, 4096)


def hot_rows_of(cache: Any) -> HotRows | None:
    """Finds the offloaded pool in a layer's cache."""
    parts = jax.tree.leaves(cache, is_leaf=lambda part: isinstance(part, HotRows))
    return next((part for part in parts if isinstance(part, HotRows)), None)


class TieredPool:
    """Each share of the pool has tiers of its own, so a step moves no cached row between devices."""

    def __init__(self, stage: StageContext, pool: Pool, pages: int, tiers: Tiers, counts: TierCounts) -> None:
        """Takes over `pool` as the devices' buffer. The tiers have so many `pages` for each rank."""
        array, self.local, self.dtype = array_of(pool), LocalDevices(stage), pool.dtype
        self.buffer = self.local.view(array)
        self.described = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
        self.shard = jax.ShapeDtypeStruct(array.sharding.shard_shape(array.shape), array.dtype)
        self.shares: dict[Share, TieredLayer] = {}
        for share in shares_of(array, self.local.devices):
            page = share.page_rows, len(share.heads), pool.shape[-1]
            self.shares[share] = TieredLayer(pages, len(self.shard), page, pool.dtype, tiers, counts)

    @property
    def buffer_rows(self) -> int:
        """The rows that each device holds."""
        return self.shard.shape[0] * self.shard.shape[1]

    def read(self, rank: int, pages: Sequence[int], positions: range) -> Rows:
        """Gives every process a sequence's rows at these positions, as they are stored."""
        rows = np.zeros((len(positions), *self.described.shape[2:]), self.shard.dtype)
        for share, tiered in self._of_rank(rank):
            rows[share.part_of(positions)] = tiered.cold.read(share.cache_rows(pages, positions))
        return (
            self._gathered(rank, positions, rows)
            if self.local.stage.mesh and jax.process_count() > 1
            else rows
        )

    def write(self, rank: int, pages: Sequence[int], positions: range, rows: Rows) -> None:
        """Stores this process's part of a sequence's rows at these positions."""
        for share, tiered in self._of_rank(rank):
            tiered.write(share.cache_rows(pages, positions), rows[share.part_of(positions)])

    def copy_page(self, rank: int, original: int, copy: int, tokens: int) -> None:
        """Copies the rows of a page's first `tokens`."""
        for share, tiered in self._of_rank(rank):
            source, target = (share.cache_rows([page], range(tokens)) for page in (original, copy))
            tiered.write(target, tiered.cold.read(source))

    def upload_pending(self) -> None:
        """Brings the rows that the shares have admitted to the devices' buffers."""
        pending = {share: new for share, tiered in self.shares.items() if (new := tiered.take_pending())}
        longest, most = max((len(places) for places, _ in pending.values()), default=0), _UPLOAD_ROWS[-1]
        for start in range(0, longest, most):
            index, values = self._no_rows(next(n for n in _UPLOAD_ROWS if n >= min(most, longest - start)))
            for share, both in pending.items():
                (places, rows), heads = (each[start : start + most] for each in both), values.shape[2]
                for nth, devices in enumerate(share.holders):
                    for device in devices:
                        index[device, : len(places)] = places
                        values[device, : len(places)] = rows[:, nth * heads : (nth + 1) * heads]
            self._upload(index, values)

    def warm_up(self) -> None:
        for count in _UPLOAD_ROWS if self.shares else ():
            self._upload(*self._no_rows(count))

    def _of_rank(self, rank: int) -> list[tuple[Share, TieredLayer]]:
        return [(share, tiered) for share, tiered in self.shares.items() if share.rank == rank]

    def _gathered(self, rank: int, positions: range, rows: Rows) -> Rows:
        """Fills in the other processes' parts of `rows`, through the devices to which they belong."""
        stage, stripes = self.local.stage, self.described.shape[1] // self.shard.shape[1]
        each, steps = 1 << (len(rows) // stripes).bit_length(), np.arange(len(rows))  # few shapes to compile
        places = (positions.start + steps) % stripes * each + steps // stripes
        page = np.zeros((1, stripes * each, *rows.shape[1:]), rows.dtype)
        page[0, places] = rows
        return moves.fetch(stage, rank, moves.sharded_like(stage, rank, self.described, page))[0, places]

    def _no_rows(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        shape = self.local.count, count
        return np.full(shape, -1, np.int32), np.zeros((*shape, *self.shard.shape[2:]), self.shard.dtype)

    def _upload(self, index: np.ndarray, values: np.ndarray) -> None:
        scatter = self.local.jit(_put_rows, donates=True)
        self.buffer = scatter(self.buffer, self.local.put(index), self.local.put(values))


def _put_rows(buffer: Array, places: Array, rows: Array) -> Array:
    """Writes rows into a pool that is one sequence with its pages in order. Place -1 is skipped."""
    page, offset = jnp.divmod(places, buffer.shape[1])
    return buffer.at[jnp.where(places >= 0, page, len(buffer)), offset].set(rows, mode="drop")
