"""The cache's arrays and tiers, and every operation on them outside the layers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from hla_jax.cache.layout import parts_of
from hla_jax.cache.pools import reserve_cache
from hla_jax.cache.size import CacheSize, HotRows
from hla_jax.cache.snapshots import Snapshot
from hla_jax.cache.tiers.cold_pages import Rows, Tiers
from hla_jax.cache.tiers.counts import TierCounts
from hla_jax.cache.tiers.disk_pages import LostPages
from hla_jax.cache.tiers.layer import TieredLayer
from hla_jax.engine import moves
from hla_jax.errors import CheckpointError
from hla_jax.layers.model import Model
from sharding.transfers import min_over_processes

UPLOAD_ROWS = (64, 256, 1024, 4096)
_PIECE_BYTES = 16 << 20


class Storage:
    def __init__(self, model: Model, size: CacheSize, tiers: Tiers | None = None) -> None:
        self._model, self.size, self.tiers = model, size, tiers
        self.parts, self.counts = parts_of(model, size), TierCounts()
        stages = model.stage_contexts(split=False)
        self._stages = [stages[stage] for stage in model.stages]
        self._holders = model.mesh.parts(stages[0].page_axis) if model.mesh else 1
        self._head_shares = model.mesh.parts("heads") if model.mesh else 1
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
        states = (part for parts in self.parts for part in parts if not part.tokens_per_row)
        return 4 * sum(math.prod(part.shape) for part in states)

    def reset(self) -> None:
        """Reserves a new cache, at the start or after an interrupted step has consumed donated arrays."""
        self.counts.failure = None
        self.caches: list[Any] = []
        self.tiered: dict[int, TieredLayer] = {}
        self.caches = reserve_cache(self._model, self.size)
        for layer, numbers in enumerate(self._hot):
            for pool in self._arrays(layer, numbers):
                assert self.tiers
                row = pool.shape[2:]
                self.tiered[layer] = TieredLayer(self.size, row, pool.dtype, self.tiers, self.counts)

    def require_intact(self) -> None:
        """Raises in every process if the disk tier has failed. Call it before using rows from the disk."""
        failure = self.counts.failure
        has_disk = self.tiers and self.tiers.disk_dir
        if has_disk and self._model.mesh and not min_over_processes(failure is None):
            failure = failure or CheckpointError("another process could not read or write its disk tier")
        if failure:
            raise LostPages(failure)

    def snapshot(self, rank: int, slot: int, layers: Iterable[int]) -> Snapshot:
        return {
            layer: moves.take(
                self._stages[layer], rank, self._arrays(layer, self._states[layer]), np.array([slot])
            )
            for layer in layers
            if self._states[layer]
        }

    def restore(self, rank: int, slot: int, snapshot: Snapshot, layers: Iterable[int]) -> None:
        for layer in layers:
            if layer in snapshot:
                self._put(rank, layer, self._states[layer], np.array([slot]), snapshot[layer])

    def copy_page(self, rank: int, original: int, copy: int, rows: int, layers: Iterable[int]) -> None:
        """Copies page `original`, whose first `rows` rows are written, to page `copy`."""
        for layer in layers:
            if pools := self._pools[layer]:
                content = moves.take(
                    self._stages[layer], rank, self._arrays(layer, pools), np.array([original])
                )
                self._put(rank, layer, pools, np.array([copy]), content)
            if rows and (tiered := self.tiered.get(layer)):
                source, target = (page * self.size.page_size + np.arange(rows) for page in (original, copy))
                tiered.write(target, tiered.cold.read(source))

    def upload_pending(self, layer: int) -> None:
        places, rows = self.tiered[layer].take_pending() or ((), ())
        for start in range(0, len(places), most := UPLOAD_ROWS[-1]):
            count = len(places[start : start + most])
            self._put_rows(layer, next(n for n in UPLOAD_ROWS if n >= count), places[start:], rows[start:])

    def hot_pool(self, layer: int) -> Array:
        return self._arrays(layer, self._hot[layer])[0]

    def with_hot_pool(self, layer: int, cache: Any) -> Any:
        """Returns `cache` with the layer's present hot pool, which loading pages has replaced."""

        def is_hot(part: Any) -> bool:
            return isinstance(part, HotRows)

        return jax.tree.map(
            lambda new, own: own if is_hot(own) else new, cache, self.caches[layer], is_leaf=is_hot
        )

    def warm_up(self, slot: int, page: int) -> None:
        """Compiles the copies, by copying a slot and a page onto themselves."""
        layers = range(len(self.parts))
        self.restore(0, slot, self.snapshot(0, slot, layers), layers)
        self.copy_page(0, page, page, 0, layers)
        for layer in self.tiered:
            for count in UPLOAD_ROWS:
                self._put_rows(layer, count, (), ())

    def pieces(self, layer: int, nth: int, tokens: int) -> Iterator[range]:
        """Splits a sequence's rows of one cache array into runs of whole pages."""
        each = self.parts[layer][nth].tokens_per_row
        step = self._piece_pages(layer, nth) * self.size.page_size
        runs = (range(start // each, min(start + step, tokens) // each) for start in range(0, tokens, step))
        return filter(None, runs)

    def read_rows(self, rank: int, layer: int, nth: int, pages: Sequence[int], piece: range) -> Rows:
        part, width = self.parts[layer][nth], self.parts[layer][nth].shape[-1]
        if part.hot:
            return self.tiered[layer].cold.read(self._cache_rows(pages, piece))[..., :width]
        index, places = self._places(layer, nth, pages, piece)
        (content,) = moves.take(self._stages[layer], rank, self._arrays(layer, [nth]), index)
        return moves.fetch(self._stages[layer], rank, content)[places][..., :width]

    def write_rows(
        self, rank: int, layer: int, nth: int, pages: Sequence[int], piece: range, rows: Rows
    ) -> None:
        (pool,) = self._arrays(layer, [nth])
        rows = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, pool.shape[-1] - rows.shape[-1])])
        if self.parts[layer][nth].hot:
            self.tiered[layer].write(self._cache_rows(pages, piece), rows)
            return
        index, places = self._places(layer, nth, pages, piece)
        content = np.zeros((len(index), *pool.shape[1:]), pool.dtype)
        content[places] = rows
        self._put(rank, layer, [nth], index, [moves.sharded_like(self._stages[layer], rank, pool, content)])

    def read_state(self, rank: int, layer: int, nth: int, snapshot: Snapshot) -> np.ndarray:
        (state,) = moves.fetch(self._stages[layer], rank, snapshot[layer][self._states[layer].index(nth)])
        return state[self.parts[layer][nth].heads(state.shape, self._head_shares)]

    def state_from_host(self, rank: int, layer: int, nth: int, state: np.ndarray) -> Array:
        (pool,) = self._arrays(layer, [nth])
        padded = np.zeros(pool.shape[1:], pool.dtype)
        padded[self.parts[layer][nth].heads(padded.shape, self._head_shares)] = state
        return moves.sharded_like(self._stages[layer], rank, pool, padded[None])

    def _piece_pages(self, layer: int, nth: int) -> int:
        part = self.parts[layer][nth]
        values = -(-self.size.page_size // part.tokens_per_row) * math.prod(part.shape)
        return max(1, min(self.size.pages, _PIECE_BYTES // (4 * values)))

    def _cache_rows(self, pages: Sequence[int], piece: range) -> np.ndarray:
        page, offset = np.divmod(np.arange(piece.start, piece.stop), self.size.page_size)
        return np.array(pages)[page] * self.size.page_size + offset

    def _places(self, layer: int, nth: int, pages: Sequence[int], piece: range) -> tuple[np.ndarray, Any]:
        """Returns the piece's pages, padded to a fixed count, and each row's place among them."""
        rows = np.arange(piece.start, piece.stop)
        page, offset = self.parts[layer][nth].places(rows, self.size.page_size, self._holders)
        index = np.full(self._piece_pages(layer, nth), self.size.pages)
        index[: page[-1] + 1 - page[0]] = pages[page[0] : page[-1] + 1]
        return index, (page - page[0], offset)

    def _put_rows(self, layer: int, count: int, places: Any, rows: Any) -> None:
        (pool,), used = self._arrays(layer, self._hot[layer]), min(count, len(places))
        index, values = np.full(count, -1, np.int32), np.zeros((count, *pool.shape[2:]), pool.dtype)
        if used:
            index[:used], values[:used] = places[:used], rows[:used]
        self._replace(layer, self._hot[layer], [moves.put_rows(self._stages[layer], pool, index, values)])

    def _put(
        self, rank: int, layer: int, numbers: list[int], index: np.ndarray, values: Sequence[Array]
    ) -> None:
        arrays = self._arrays(layer, numbers)
        self._replace(layer, numbers, moves.put(self._stages[layer], rank, arrays, index, values))

    def _arrays(self, layer: int, numbers: list[int]) -> list[Array]:
        leaves = jax.tree.leaves(self.caches[layer])
        return [leaves[nth] for nth in numbers]

    def _replace(self, layer: int, numbers: list[int], arrays: Sequence[Array]) -> None:
        leaves, structure = jax.tree.flatten(self.caches[layer])
        for nth, array in zip(numbers, arrays, strict=True):
            leaves[nth] = array
        self.caches[layer] = jax.tree.unflatten(structure, leaves)
