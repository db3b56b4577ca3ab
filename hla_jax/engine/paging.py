"""Attention over an offloaded KV cache: brings selected rows to the device, in as many passes as needed."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.cache.tiers.counts import TierCounts
from hla_jax.cache.tiers.layer import Picks
from hla_jax.cache.tiers.shares import Share
from hla_jax.engine.tiered_pool import TieredPool
from hla_jax.layers.batch import ForwardBatch
from pallas_kernels.pages import pool_of

_DENSE_PICKS = 1024


class AttendOverTiers(NamedTuple):
    """A layer's request to the host, with the options of its attention."""

    scale: float
    values: tuple[int, int]

    def results(self, tokens: int, heads: int) -> "Partial":
        """Returns the shapes of one device's answer."""
        shapes = (tokens, heads, self.values[1] - self.values[0]), (tokens, heads)
        return Partial._make(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)


class Partial(NamedTuple):
    """Attention over some of the rows."""

    out: Float[Array, "tokens heads value"]
    log_denominator: Float[Array, "tokens heads"]


class HostBatchMetadata:
    """The sequence and position of each token that one data-parallel rank has in a step, in NumPy."""

    def __init__(self, sequences: pk.Sequences) -> None:
        boundaries, self.past, slots, self._table = map(np.asarray, sequences)
        lengths = boundaries[1:] - boundaries[:-1]
        self.present = np.flatnonzero(lengths)
        self.slots, self.last_rows = slots[self.present], boundaries[1:][self.present] - 1
        self.sequence = np.repeat(np.arange(len(lengths)), lengths)
        self.position = (self.past - boundaries[:-1])[self.sequence] + np.arange(len(self.sequence))
        self._new: dict[Share, tuple[np.ndarray, np.ndarray]] = {}

    def cache_rows(
        self,
        share: Share,
        sequence: Int[np.ndarray, " rows"],
        positions: Picks,
        last: Int[np.ndarray, " rows"],
    ) -> Picks:
        """Returns the rows at a share's positions, or -1 where a position is negative or past `last`."""
        real = (positions >= 0) & (positions <= last[:, None])
        page, offset = share.place(positions * real)
        return np.where(real, self._table[sequence[:, None], page] * share.page_rows + offset, -1)

    def new_rows(self, share: Share) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
        """Returns which of the step's tokens the share stores, and in which of its rows."""
        if share not in self._new:
            (tokens,) = (self.position % share.stripes == share.stripe).nonzero()
            page, offset = share.place(self.position[tokens])
            self._new[share] = tokens, self._table[self.sequence[tokens], page] * share.page_rows + offset
        return self._new[share]


class Pager:
    """Gives each of this process's devices attention over its own rows. The layer merges the results."""

    def __init__(self, slots: int, prefetch: bool, counts: TierCounts) -> None:
        self._slots, self._prefetches, self._counts = slots, prefetch, counts
        self._latest: dict[tuple[int, int], Picks] = {}  # by rank, layer and slot: the last token's selection
        self._buffers: dict[Any, pk.Sequences] = {}

    def attend(
        self,
        layer: int,
        pool: TieredPool,
        steps: list[HostBatchMetadata],
        request: AttendOverTiers,
        q: Array,
        new_rows: Array,
        selection: Array | None = None,
    ) -> Partial:
        """Stores the rows of each rank's step, and attends to the cache. Nothing need be computed yet.

        On a mesh, each device gives all the tokens of its rank, and the heads that read its rows.
        """
        if not pool.shares:
            shapes = request.results(*q.sharding.shard_shape(q.shape)[:2])
            return Partial._make(map(pool.local.elsewhere, shapes))
        if selection is not None and self._prefetches:
            self._prefetch(layer, pool, steps, selection)
        for share, tiered in pool.shares.items():
            tokens, places = steps[share.rank].new_rows(share)
            by_head = [pool.local.fetch(new_rows, devices[0])[tokens] for devices in share.holders]
            tiered.write(places, np.hstack(by_head) if by_head[1:] else by_head[0], hot=True)

        local, q, result = pool.local, pool.local.view(q), None
        sequences = self._as_one_sequence(pool, rows := q.shape[0] // local.count)
        one_pass = local.jit(_one_pass, local.stage.backend, local.stage.dtype, pool.dtype, request)
        for picks in self._passes(layer, pool, steps, selection, rows):
            with self._counts.timing(self._counts.device):
                pool.upload_pending()
            result = one_pass(q, pool.buffer, selected := local.put(picks), sequences, result)
        if not any(len(step.position) for step in steps):  # a warm-up, which must also compile a later pass
            one_pass(q, pool.buffer, selected, sequences, result)
        assert result
        return Partial._make(map(local.on_stage, result))

    def _passes(
        self, layer: int, pool: TieredPool, steps: list[HostBatchMetadata], selection: Array | None, rows: int
    ) -> Iterator[Int[np.ndarray, "devices rows picks"]]:
        """Yields each device's picks from its buffer, for as long as any has rows left to load."""
        if selection is None:
            width = min(_DENSE_PICKS, pool.buffer_rows)
            wanted = {share: _all_rows(share, steps[share.rank], width) for share in pool.shares}
        else:
            width, wanted = selection.shape[1], {}
            for rank, device in {share.rank: share.devices[0] for share in pool.shares}.items():
                step, positions = steps[rank], pool.local.fetch(selection, device)
                if (rank, layer) not in self._latest:
                    self._latest[rank, layer] = np.full((self._slots, width), -1, np.int32)
                self._latest[rank, layer][step.slots] = positions[step.last_rows]
                for share in (each for each in pool.shares if each.rank == rank):
                    own = share.own_picks(positions[: len(step.position)])
                    wanted[share] = iter([step.cache_rows(share, step.sequence, own, step.position)])
        loads = [itertools.chain.from_iterable(map(pool.shares[x].passes, wanted[x])) for x in wanted]
        for load in itertools.zip_longest(*loads):
            picks = np.full((pool.local.count, rows, width), -1, np.int32)
            for share, places in zip(wanted, load, strict=True):
                for device in () if places is None else share.devices:
                    picks[device, : len(places), : places.shape[1]] = places
            yield picks

    def _prefetch(self, layer: int, pool: TieredPool, steps: list[HostBatchMetadata], selection: Any) -> None:
        """Fetches likely rows while the device runs earlier layers. A wrong guess costs only time."""
        counts = self._counts
        counts.in_background = not selection.is_ready()
        with counts.timing(counts.device):
            for share, tiered in pool.shares.items():
                if guesses := self._guesses(layer, share.rank, (step := steps[share.rank]).slots):
                    own = share.own_picks(np.concatenate(guesses, axis=1))
                    tiered.prefetch(
                        step.cache_rows(share, step.present, own, step.past[step.present] - 1).ravel()
                    )
            pool.upload_pending()
        counts.in_background = False

    def _guesses(self, layer: int, rank: int, slots: Int[np.ndarray, " sequences"]) -> list[Picks]:
        """Returns the last step's selection here, the token after each, and the last sparse layer's."""
        guesses = []
        if (rank, layer) in self._latest:
            guesses += [latest := self._latest[rank, layer][slots], np.where(latest < 0, -1, latest + 1)]
        if earlier := [each for each in self._latest if (rank, 0) <= each < (rank, layer)]:
            guesses.append(self._latest[max(earlier)][slots])
        return guesses

    def _as_one_sequence(self, pool: TieredPool, rows: int) -> pk.Sequences:
        """Describes a device's buffer as one sequence, all of which every token may attend to."""
        local, (hot_pages, page_rows, *_) = pool.local, pool.shard.shape
        if (key := (local.stage.index, page_rows, rows)) not in self._buffers:
            pages = np.arange(hot_pages + rows // page_rows + 2) % hot_pages
            fields = [0, rows], [pool.buffer_rows], [0], [pages]
            each = (local.put(np.array([field] * local.count, np.int32)) for field in fields)
            self._buffers[key] = pk.Sequences._make(map(jnp.asarray, each))
        return self._buffers[key]


def _all_rows(share: Share, step: HostBatchMetadata, width: int) -> Iterator[Picks]:
    """Yields the rows that dense attention reads, `width` for each token at a time."""
    for start in range(0, step.position.max(initial=0) // share.stripes + 1, width):
        positions = (start + np.arange(width, dtype=np.int32)[None]) * share.stripes + share.stripe
        yield step.cache_rows(share, step.sequence, positions, step.position)


def _one_pass(
    backend: str,
    dtype: str,
    pool_dtype: Any,
    request: AttendOverTiers,
    q: Array,
    buffer: Array,
    picks: Array,
    sequences: pk.Sequences,
    earlier: Partial | None,
) -> Partial:
    """Attends to the picked rows of a device's buffer, and merges that with the earlier passes."""
    batch, pool = ForwardBatch(sequences, backend, dtype), pool_of(buffer, pool_dtype)
    out, log_total = batch.partial_attention(q, pool, selected=picks, **request._asdict())
    if earlier is None:
        return Partial(out.astype(jnp.float32), log_total)
    gap = log_total - earlier.log_denominator
    merged = jax.nn.sigmoid(gap)[..., None] * out + jax.nn.sigmoid(-gap)[..., None] * earlier.out
    return Partial(merged, jnp.logaddexp(log_total, earlier.log_denominator))
