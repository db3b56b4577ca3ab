"""Attention over an offloaded KV cache: brings selected rows to the device, in as many passes as needed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.cache.tiers.layer import Picks
from hla_jax.engine.storage import Storage
from hla_jax.layers.stage import PER_DEVICE, REPLICATED, StageContext

_DENSE_PICKS = 1024


class AttendOverTiers(NamedTuple):
    """A layer's request to the host, with the options of its attention."""

    scale: float
    values: tuple[int, int]


class _Partial(NamedTuple):
    """Attention over some of the rows."""

    out: Float[Array, "tokens heads value"]
    log_denominator: Float[Array, "tokens heads"]


class HostBatchMetadata:
    """The sequence, position and cache row of each of a step's tokens, in NumPy."""

    def __init__(self, sequences: pk.Sequences, rows: int, page_size: int) -> None:
        boundaries, self.past, slots, self._table = map(np.asarray, sequences)
        lengths, self.rows, self._page_size = boundaries[1:] - boundaries[:-1], rows, page_size
        self.present = np.flatnonzero(lengths)
        self.slots, self.last_rows = slots[self.present], boundaries[1:][self.present] - 1
        self.sequence = np.repeat(np.arange(len(lengths)), lengths)
        self.position = (self.past - boundaries[:-1])[self.sequence] + np.arange(len(self.sequence))
        self.new = self.cache_rows(self.sequence, self.position[:, None], self.position)[:, 0]

    def cache_rows(
        self, sequence: Int[np.ndarray, " rows"], positions: Picks, last: Int[np.ndarray, " rows"]
    ) -> Picks:
        """Returns the cache rows at these positions, or -1 where a position is negative or past `last`."""
        real = (positions >= 0) & (positions <= last[:, None])
        page, offset = np.divmod(positions * real, self._page_size)
        return np.where(real, self._table[sequence[:, None], page] * self._page_size + offset, -1)


class Pager:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._latest: dict[int, Picks] = {}  # by layer and slot, what the latest token selected
        self._buffers: dict[tuple[StageContext, int], pk.Sequences] = {}

    def attend(
        self,
        layer: int,
        stage: StageContext,
        step: HostBatchMetadata,
        request: AttendOverTiers,
        q: Array,
        new_rows: Array,
        selection: Array | None = None,
    ) -> Array:
        """Stores the step's rows, and returns the layer's attention. `selection` need not be computed yet."""
        storage, tiered, result = self._storage, self._storage.tiered[layer], None
        if selection is not None and storage.tiers and storage.tiers.prefetch:
            self._prefetch(layer, step, selection)
        tiered.write(step.new, stage.fetch_rows(new_rows)[: len(step.new)], hot=True)
        one_pass = stage.programs.jit(_one_pass, static=3)
        for wanted in self._wanted(layer, None if selection is None else stage.fetch_rows(selection), step):
            for places in tiered.passes(wanted):
                with storage.counts.timing(storage.counts.device):
                    storage.upload_pending(layer)
                picks, pool = np.full((step.rows, places.shape[1]), -1, np.int32), storage.hot_pool(layer)
                picks[: len(places)] = places
                static = stage, request, getattr(pool.sharding, "spec", None)
                selected = stage.put_rows(picks) if stage.mesh else picks
                arrays = q, pool, selected, self._buffer(stage, step.rows)
                result = one_pass(*static, *arrays, result)
        if not len(step.new):  # a warm-up, which must also compile a later pass
            one_pass(*static, *arrays, result)
        assert result
        return result.out

    def _wanted(self, layer: int, selection: Picks | None, step: HostBatchMetadata) -> Iterator[Picks]:
        if selection is None:
            width = min(_DENSE_PICKS, self._buffer_rows)
            for start in range(0, step.position.max(initial=0) + 1, width):
                positions = start + np.arange(width, dtype=np.int32)[None]
                yield step.cache_rows(step.sequence, positions, step.position)
            return
        if layer not in self._latest:
            self._latest[layer] = np.full((self._storage.size.slots, selection.shape[1]), -1, np.int32)
        self._latest[layer][step.slots] = selection[step.last_rows]
        yield step.cache_rows(step.sequence, selection[: len(step.new)], step.position)

    def _prefetch(self, layer: int, step: HostBatchMetadata, selection: Any) -> None:
        """Fetches likely rows while the device runs earlier layers. A wrong guess costs only time.

        It guesses what the last step selected here, the token after each, and what the last sparse layer did.
        """
        guesses, counts = [], self._storage.counts
        if layer in self._latest:
            guesses += [latest := self._latest[layer][step.slots], np.where(latest < 0, -1, latest + 1)]
        if earlier := [each for each in self._latest if each < layer]:
            guesses.append(self._latest[max(earlier)][step.slots])
        if guesses:
            counts.in_background = not selection.is_ready()
            with counts.timing(counts.device):
                positions = np.concatenate(guesses, axis=1)
                rows = step.cache_rows(step.present, positions, step.past[step.present] - 1)
                self._storage.tiered[layer].prefetch(rows.ravel())
                self._storage.upload_pending(layer)
            counts.in_background = False

    @property
    def _buffer_rows(self) -> int:
        return (self._storage.size.hot_pages or 0) * self._storage.size.page_size

    def _buffer(self, stage: StageContext, rows: int) -> pk.Sequences:
        """Describes the device's buffer as one sequence, all of which every token may attend to."""
        if (stage, rows) not in self._buffers:
            page_size = self._storage.size.page_size
            pages = np.arange(self._buffer_rows // page_size + rows // page_size + 2)
            fields = [0, rows], [self._buffer_rows], [0], [pages % (self._buffer_rows // page_size)]
            self._buffers[stage, rows] = stage.put(pk.Sequences._make(np.array(x, np.int32) for x in fields))
        return self._buffers[stage, rows]


def _one_pass(
    stage: StageContext, request: AttendOverTiers, pool_spec: PartitionSpec, *arrays: Any
) -> _Partial:
    """Attends to the picked rows of the hot pool, and merges that with the earlier passes."""

    def on_device(
        q: Array, pool: Array, picks: Array, buffer: pk.Sequences, earlier: _Partial | None
    ) -> _Partial:
        batch = stage.batch(buffer, len(q))
        out, log_total = batch.partial_attention(q, pool, selected=picks, **request._asdict())
        if earlier is None:
            return _Partial(out.astype(jnp.float32), log_total)
        gap = log_total - earlier.log_denominator
        merged = jax.nn.sigmoid(gap)[..., None] * out + jax.nn.sigmoid(-gap)[..., None] * earlier.out
        return _Partial(merged, jnp.logaddexp(log_total, earlier.log_denominator))

    in_specs = PER_DEVICE, pool_spec, PER_DEVICE, REPLICATED, PER_DEVICE
    return stage.shard_map(on_device, in_specs, PER_DEVICE)(*arrays)
