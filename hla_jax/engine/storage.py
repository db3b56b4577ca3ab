"""The cache's arrays, and every operation on them outside the layers. `TieredPool` has offloaded rows."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from hla_jax.cache.layout import parts_of
from hla_jax.cache.pools import reserve_cache
from hla_jax.cache.size import CacheSize
from hla_jax.cache.snapshots import Snapshot
from hla_jax.cache.tiers.cold_pages import Rows, Tiers
from hla_jax.cache.tiers.counts import TierCounts
from hla_jax.cache.tiers.disk_pages import LostPages
from hla_jax.engine import moves
from hla_jax.engine.tiered_pool import TieredPool, hot_rows_of
from hla_jax.errors import CheckpointError
from hla_jax.layers.draft_model import DraftModel
from hla_jax.layers.model import Model
from hla_jax.layers.stage import StageContext
from sharding.transfers import min_over_processes

_PIECE_BYTES = 16 << 20


class Storage:
    def __init__(
        self, model: Model, size: CacheSize, tiers: Tiers | None = None, draft: DraftModel | None = None
    ) -> None:
        self._model, self.size, self.tiers, self._draft = model, size, tiers, draft
        self.parts, self.counts = parts_of(model, size, draft), TierCounts()
        self.model_layers = range(len(model.layers))
        self.draft_layers = range(len(model.layers), len(self.parts))
        stages = model.stage_contexts(split=False)
        self.stages = [stages[stage] for stage in model.stages] + stages[-1:] * len(self.draft_layers)
        self.holders = model.mesh.parts(stages[0].page_axis) if model.mesh else 1
        self.head_shares = model.mesh.parts("heads") if model.mesh else 1
        self._states, self._pools, self._hot = (
            [[nth for nth, part in enumerate(parts) if is_of_kind(part)] for parts in self.parts]
            for is_of_kind in (
                lambda part: not part.tokens_per_row,
                lambda part: part.is_paged_on_device,
                lambda part: part.hot,
            )
        )
        self.reset()

    @property
    def snapshot_bytes(self) -> int:
        """What one sequence's state takes on all the devices of its rank, with any padding and copies."""
        states = (each for layer, own in enumerate(self._states) for each in self.arrays(layer, own))
        devices = self._model.mesh.degrees.rank_devices if self._model.mesh else 1
        return devices * sum(
            math.prod(x.sharding.shard_shape(x.shape)[1:]) * x.dtype.itemsize for x in states
        )

    @property
    def model_has_state(self) -> bool:
        return any(self._states[layer] for layer in self.model_layers)

    def rewritable_rows(self, position: int) -> int:
        """Counts the rows from `position` on that can be written again at no loss."""
        if not (self.tiers and self.tiers.cold_rank):
            return self.size.pages * self.size.page_size - position
        # Each device compresses its share of a page at its last row.
        return max(0, self.size.page_size - self.holders - (position - 1) % self.size.page_size - 1)

    def reset(self) -> None:
        """Reserves a new cache, at the start or after an interrupted step has consumed donated arrays."""
        self.counts.failure = None
        self.caches: list[Any] = []
        self.tiered: dict[int, TieredPool] = {}
        self.caches = reserve_cache(self._model, self.size, self._draft)
        for layer, hot in enumerate(map(hot_rows_of, self.caches)):
            if hot and self.tiers:
                pool = TieredPool(self.stages[layer], hot.pool, self.size.pages, self.tiers, self.counts)
                self.tiered[layer] = pool
                self.replace(layer, self._hot[layer], [pool.described])  # layers need only its shape

    def require_intact(self) -> None:
        """Raises in every process if the disk tier has failed. Call it before using rows from the disk."""
        failure = self.counts.failure
        has_disk = self.tiers and self.tiers.disk_dir
        if has_disk and self._model.mesh and not min_over_processes(failure is None):
            failure = failure or CheckpointError("another process could not read or write its disk tier")
        if failure:
            raise LostPages(failure)

    def snapshot(self, rank: int, slot: int, layers: Iterable[int]) -> Snapshot:
        return self._take(rank, self._states, slot, layers)

    def restore(self, rank: int, slot: int, snapshot: Snapshot, layers: Iterable[int]) -> None:
        self._put_all(rank, self._states, slot, {at: snapshot[at] for at in layers if at in snapshot})

    def copy_page(self, rank: int, original: int, copy: int, rows: int, layers: Sequence[int]) -> None:
        """Copies page `original`, whose first `rows` rows are written, to page `copy`."""
        self._put_all(rank, self._pools, copy, self._take(rank, self._pools, original, layers))
        for layer in layers:
            if rows and layer in self.tiered:
                self.tiered[layer].copy_page(rank, original, copy, rows)

    def warm_up(self, slot: int, page: int) -> None:
        """Compiles the copies, by copying a slot and a page onto themselves."""
        layers = range(len(self.parts))
        self.restore(0, slot, self.snapshot(0, slot, layers), layers)
        for own in (self.model_layers, self.draft_layers):  # a step takes their snapshots apart
            self.snapshot(0, slot, own)
        self.copy_page(0, page, page, 0, layers)
        for pool in self.tiered.values():
            pool.warm_up()

    def pieces(self, layer: int, nth: int, tokens: int) -> Iterator[range]:
        """Splits a sequence's rows of one cache array into runs of whole pages."""
        each = self.parts[layer][nth].tokens_per_row
        step = self._piece_pages(layer, nth) * self.size.page_size
        runs = (range(start // each, min(start + step, tokens) // each) for start in range(0, tokens, step))
        return filter(None, runs)

    def read_rows(self, rank: int, layer: int, nth: int, pages: Sequence[int], piece: range) -> Rows:
        part, width = self.parts[layer][nth], self.parts[layer][nth].shape[-1]
        if part.hot:
            return self.tiered[layer].read(rank, pages, piece)[..., :width]
        index, places = self._places(layer, nth, pages, piece)
        (content,) = moves.take(self.stages[layer], rank, self.arrays(layer, [nth]), index)
        return moves.fetch(self.stages[layer], rank, content)[places][..., :width]

    def write_rows(
        self, rank: int, layer: int, nth: int, pages: Sequence[int], piece: range, rows: Rows
    ) -> None:
        (pool,) = self.arrays(layer, [nth])
        rows = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, pool.shape[-1] - rows.shape[-1])])
        if self.parts[layer][nth].hot:
            self.tiered[layer].write(rank, pages, piece, rows)
            return
        index, places = self._places(layer, nth, pages, piece)
        content = np.zeros((len(index), *pool.shape[1:]), pool.dtype)
        content[places] = rows
        self.put(rank, layer, [nth], index, [moves.sharded_like(self.stages[layer], rank, pool, content)])

    def read_state(self, rank: int, layer: int, nth: int, snapshot: Snapshot) -> np.ndarray:
        (state,) = moves.fetch(self.stages[layer], rank, snapshot[layer][self._states[layer].index(nth)])
        return state[self.parts[layer][nth].heads(state.shape, self.head_shares)]

    def state_from_host(self, rank: int, layer: int, nth: int, state: np.ndarray) -> Array:
        (pool,) = self.arrays(layer, [nth])
        padded = np.zeros(pool.shape[1:], pool.dtype)
        padded[self.parts[layer][nth].heads(padded.shape, self.head_shares)] = state
        return moves.sharded_like(self.stages[layer], rank, pool, padded[None])

    def arrays(self, layer: int, numbers: Sequence[int]) -> list[Array]:
        """Returns these leaves of a layer's cache."""
        leaves = jax.tree.leaves(self.caches[layer])
        return [leaves[nth] for nth in numbers]

    def put(
        self, rank: int, layer: int, numbers: list[int], index: np.ndarray, values: Sequence[Array]
    ) -> None:
        """Writes slots or pages, laid out as `moves.take` gives them, into leaves of a layer's cache."""
        arrays = self.arrays(layer, numbers)
        self.replace(layer, numbers, moves.put(self.stages[layer], rank, arrays, index, values))

    def _piece_pages(self, layer: int, nth: int) -> int:
        part = self.parts[layer][nth]
        values = -(-self.size.page_size // part.tokens_per_row) * math.prod(part.shape)
        return max(1, min(self.size.pages, _PIECE_BYTES // (4 * values)))

    def _places(self, layer: int, nth: int, pages: Sequence[int], piece: range) -> tuple[np.ndarray, Any]:
        """Returns the piece's pages, padded to a fixed count, and each row's place among them."""
        rows = np.arange(piece.start, piece.stop)
        page, offset = self.parts[layer][nth].places(rows, self.size.page_size, self.holders)
        index = np.full(self._piece_pages(layer, nth), self.size.pages)
        index[: page[-1] + 1 - page[0]] = pages[page[0] : page[-1] + 1]
        return index, (page - page[0], offset)

    def _take(self, rank: int, numbers: list[list[int]], at: int, layers: Iterable[int]) -> Snapshot:
        """Gathers one slot or page from each layer's arrays with these `numbers`, in a program a stage."""
        taken: Snapshot = {}
        for stage, own in self.by_stage(layer for layer in layers if numbers[layer]):
            arrays, structure = jax.tree.flatten({layer: self.arrays(layer, numbers[layer]) for layer in own})
            taken |= jax.tree.unflatten(structure, moves.take(stage, rank, arrays, np.array([at])))
        return taken

    def _put_all(self, rank: int, numbers: list[list[int]], at: int, values: Snapshot) -> None:
        """Reverses `_take`."""
        for stage, own in self.by_stage(values):
            arrays, structure = jax.tree.flatten({layer: self.arrays(layer, numbers[layer]) for layer in own})
            new = jax.tree.leaves({layer: values[layer] for layer in own})
            for layer, each in jax.tree.unflatten(
                structure, moves.put(stage, rank, arrays, np.array([at]), new)
            ).items():
                self.replace(layer, numbers[layer], each)

    def by_stage(self, layers: Iterable[int]) -> Iterator[tuple[StageContext, list[int]]]:
        return ((stage, list(own)) for stage, own in itertools.groupby(layers, self.stages.__getitem__))

    def replace(self, layer: int, numbers: Sequence[int], arrays: Sequence[Any]) -> None:
        leaves, structure = jax.tree.flatten(self.caches[layer])
        for nth, array in zip(numbers, arrays, strict=True):
            leaves[nth] = array
        self.caches[layer] = jax.tree.unflatten(structure, leaves)
