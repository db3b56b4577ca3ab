"""Copies one sequence's KV cache and recurrent state from one mesh to another, a few pieces at a time.

The meshes may differ in page size, in how they stripe rows and pad heads, and in their pipeline stages. So a
piece travels in an order that no mesh changes: rows by position, and heads without padding.
"""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

from hla_jax.cache.layout import Part
from hla_jax.cache.session_cache import SessionCache
from hla_jax.cache.tiers.disk_pages import LostPages
from hla_jax.engine import moves
from hla_jax.engine.core import EngineCore
from hla_jax.engine.mesh_scope import mesh_scope
from hla_jax.errors import DistributedError
from pallas_kernels.trials import one_line
from sharding import host_channel, transfers

_PIECE_BYTES = 16 << 20
_SHORT_PIECES = 16  # so many fit in a full one. They spare a short prompt most of the padding
_ABSENT = np.iinfo(np.int32).max
Result = TypeVar("Result")


class HandoverFailed(Exception):
    """The copy is incomplete, and must not be used. Every process raises this at the same point."""


class _Failure(NamedTuple):
    """Not an exception, whose cycle with its frames would free pages at another time in each process."""

    cause: str


class Piece(NamedTuple):
    """A run of one layer's rows, which starts at a page of the target. Without a `capacity`, its state."""

    layer: int
    tokens: range = range(0)
    capacity: int = 0  # the tokens to which it is padded

    def rows(self, part: Part) -> range:
        return range(self.tokens.start // part.tokens_per_row, self.tokens.stop // part.tokens_per_row)


class _Selection(NamedTuple):
    """Indexes an array from `axis` on. An index past the end gives zeros."""

    axis: int
    indexes: tuple[np.ndarray, ...]


class Endpoint:
    """Reads and writes pieces on one data-parallel rank of a mesh."""

    def __init__(self, core: EngineCore, rank: int) -> None:
        mesh, self.core, self.storage, self._rank = core.runner.model.mesh, core, core.runner.storage, rank
        assert mesh
        self.devices = [mesh.ranks[stage.index][rank] for stage in self.storage.stages]
        self.spans_processes = any(len(transfers.processes_of(each)) > 1 for each in self.devices)

    def read(self, piece: Piece, cache: SessionCache) -> list[Array]:
        """Returns what the devices hold of a piece, in the neutral order, and whole on each of them."""
        parts = self._on_device(piece)
        if not piece.capacity:
            arrays = cache.state[piece.layer]
            return self._selected(piece, arrays, map(self._real_heads, parts.values(), arrays))
        if not parts:
            return []
        size, storage = self.storage.size.page_size, self.storage
        first, pages = self._pages(piece, cache, count=-(-piece.capacity // size) + 1)
        pools = storage.arrays(piece.layer, list(parts))
        arrays = moves.take(storage.stages[piece.layer], self._rank, pools, pages)
        selections = []
        for part in parts.values():
            places = np.full((2, -(-piece.capacity // part.tokens_per_row)), _ABSENT)
            places[:, : len(piece.rows(part))] = self._places(piece, part, first)
            selections.append(_Selection(0, tuple(places)))
        return self._selected(piece, arrays, selections)

    def send(self, target: "Endpoint", piece: Piece, arrays: list[Array]) -> list[Array]:
        ends = self.devices[piece.layer], target.devices[piece.layer]
        return transfers.send_to_mesh(arrays, *ends) if arrays else []

    def laid_out(self, piece: Piece, arrays: list[Array]) -> list[Array]:
        """Reverses `read`: gives pages or state as this mesh keeps them."""
        parts, selections = self._on_device(piece), []
        index: np.ndarray
        pools = self.storage.arrays(piece.layer, list(parts))
        for part, pool in zip(parts.values(), pools, strict=True):
            if piece.capacity:
                size = self.storage.size.page_size
                axis, index = 0, np.full((piece.capacity // size, pool.shape[1]), _ABSENT)
                places = self._places(piece, part, piece.tokens.start // size)
            else:
                axis, places = self._real_heads(part, pool)
                index = np.full(pool.shape[axis] if axis else 1, _ABSENT)
            index[places] = np.arange(len(places[0]))
            selections.append(_Selection(axis, (index,)))
        return self._selected(piece, arrays, selections, pools)

    def write(self, piece: Piece, arrays: list[Array], cache: SessionCache) -> None:
        if not piece.capacity:
            cache.state[piece.layer] = arrays
        elif arrays:
            _, pages = self._pages(piece, cache, count=len(arrays[0]))
            self.storage.put(self._rank, piece.layer, list(self._on_device(piece)), pages, arrays)

    def read_offloaded(self, piece: Piece, cache: SessionCache) -> dict[int, np.ndarray]:
        """Returns the rows that the host and disk tiers hold, by the number of their part."""
        return {
            nth: self.storage.read_rows(self._rank, piece.layer, nth, cache.pages, piece.tokens)
            for nth, part in enumerate(self.storage.parts[piece.layer])
            if part.hot and piece.tokens
        }

    def write_offloaded(self, piece: Piece, rows: dict[int, np.ndarray], cache: SessionCache) -> None:
        for nth, values in rows.items():
            self.storage.write_rows(self._rank, piece.layer, nth, cache.pages, piece.tokens, values)

    def _on_device(self, piece: Piece) -> dict[int, Part]:
        parts = enumerate(self.storage.parts[piece.layer])
        if piece.capacity:
            return {nth: part for nth, part in parts if part.is_paged_on_device}
        return {nth: part for nth, part in parts if not part.tokens_per_row}

    def _pages(self, piece: Piece, cache: SessionCache, count: int) -> tuple[int, np.ndarray]:
        """Returns where a piece starts among the sequence's pages, and its pages padded to `count`."""
        size, pages = self.storage.size.page_size, np.full(count, _ABSENT)
        own = cache.pages[(first := piece.tokens.start // size) : -(-piece.tokens.stop // size)]
        pages[: len(own)] = own
        return first, pages

    def _places(self, piece: Piece, part: Part, first_page: int) -> tuple[np.ndarray, ...]:
        rows = np.arange(piece.rows(part).start, piece.rows(part).stop)
        page, offset = part.places(rows, self.storage.size.page_size, self.storage.holders)
        return page - first_page, offset

    def _real_heads(self, part: Part, state: Array) -> _Selection:
        if part.head_axis is None:
            return _Selection(0, (np.arange(1),))
        return _Selection(1 + part.head_axis, (part.heads(state.shape[1:], self.storage.head_shares)[-1],))

    def _selected(self, piece: Piece, arrays: Any, selections: Any, like: Sequence[Any] = ()) -> list[Array]:
        """Indexes each array. The results are split `like` these pools, or else whole on each device."""
        if not (selections := list(selections)):
            return []
        devices, axes = self.devices[piece.layer], tuple(each.axis for each in selections)
        specs = tuple(pool.sharding.spec for pool in like) or (PartitionSpec(),) * len(axes)
        indexes = [transfers.put(np.array(each.indexes, np.int32), devices) for each in selections]
        return self.core.runner.model.programs.get(_selector, devices, axes, specs)(list(arrays), indexes)


def _selector(devices: Any, axes: tuple[int, ...], specs: tuple[PartitionSpec, ...]) -> Callable[..., Any]:
    whole = NamedSharding(devices, PartitionSpec())

    def selected(array: Array, indexes: Array, axis: int) -> Array:
        # Whole before and after, so that the only collective is one all-gather, whatever the layouts.
        array = jax.lax.with_sharding_constraint(array, whole)
        values = array.at[*[slice(None)] * axis, *indexes].get(mode="fill", fill_value=0)
        return jax.lax.with_sharding_constraint(values, whole)

    shardings = [NamedSharding(devices, spec) for spec in specs]
    return jax.jit(
        lambda arrays, indexes: list(map(selected, arrays, indexes, axes)), out_shardings=shardings
    )


class Handover:
    """Fills `copy`, on the target, with what `cache` holds. It has the pages before token `start` already."""

    def __init__(
        self, source: EngineCore, cache: SessionCache, target: EngineCore, copy: SessionCache, start: int
    ) -> None:
        self._source, self._target = Endpoint(source, cache.rank), Endpoint(target, copy.rank)
        self.cache, self.copy, self._tokens = cache, copy, range(start, cache.tokens)
        layers = range(len(self._target.storage.parts))
        self._pieces = deque(each for n in layers for each in _pieces_of(self._target, n, self._tokens))

    @property
    def is_complete(self) -> bool:
        return not self._pieces

    @property
    def nbytes(self) -> int:
        """The size of the rows and the state that it sends, without padding."""
        return sum(
            part.nbytes * (len(Piece(0, self._tokens).rows(part)) if part.tokens_per_row else 1)
            for part in itertools.chain.from_iterable(self._source.storage.parts)
        )

    def advance(self, most: int) -> int:
        """Dispatches the copies of up to `most` pieces, and returns their number. It waits for no device."""
        source, target, pieces = self._source, self._target, list(itertools.islice(self._pieces, most))
        with _using(source, self.cache):
            read = _agreed(lambda: [source.read(x, self.cache) for x in pieces], source.spans_processes)
            offloaded = _agreed(lambda: [source.read_offloaded(x, self.cache) for x in pieces], False)
        read, offloaded = _result(read), _result(offloaded)
        with mesh_scope(True):
            sent = _result(
                _agreed(lambda: list(map(functools.partial(source.send, target), pieces, read)), True)
            )
            ready = _result(_agreed(lambda: list(map(target.laid_out, pieces, sent)), False))

        def write() -> None:
            for piece, arrays, rows in zip(pieces, ready, offloaded, strict=True):
                target.write(piece, arrays, self.copy)
                target.write_offloaded(piece, rows, self.copy)

        with _using(target, self.copy):
            _result(_agreed(write, False))  # raised inside, since a failed write may have consumed the pools
        for _ in pieces:
            self._pieces.popleft()
        return len(pieces)


def bytes_under_way(pieces: int) -> int:
    """Returns the memory that `Handover.advance(pieces)` can take on a device, which has each piece whole."""
    return pieces * _PIECE_BYTES


def warm_up(source: EngineCore, target: EngineCore) -> None:
    """Compiles the programs of every hand-over in this direction, by sending pieces that have no rows."""
    meshes = [core.runner.model.mesh for core in (source, target)]
    for ranks in itertools.product(*(range(mesh.degrees.dp) for mesh in meshes if mesh)):
        sender, receiver = map(Endpoint, (source, target), ranks)
        parts = sender.storage.parts
        kinds = {(*own, sender.devices[n], receiver.devices[n]): n for n, own in enumerate(parts)}
        with source.exclusive(), target.exclusive():
            cache = SessionCache(0, [], sender.storage.snapshot(ranks[0], 0, kinds.values()))  # type: ignore[arg-type]
            for layer in kinds.values():
                pieces = [Piece(layer, range(0), capacity) for capacity in _capacities(receiver, layer)]
                for piece in [*_pieces_of(receiver, layer, range(0)), *pieces]:
                    sent = sender.send(receiver, piece, sender.read(piece, cache))
                    receiver.write(piece, receiver.laid_out(piece, sent), cache)


def _pieces_of(target: Endpoint, layer: int, tokens: range) -> Iterator[Piece]:
    if not all(part.tokens_per_row for part in target.storage.parts[layer]):
        yield Piece(layer)
    if capacities := _capacities(target, layer):
        for start in range(0, len(tokens), capacities[-1]):
            run = tokens[start : start + capacities[-1]]
            yield Piece(layer, run, next(each for each in capacities if each >= len(run)))


def _capacities(target: Endpoint, layer: int) -> list[int]:
    """Returns the sizes in tokens to which a layer's pieces are padded, or none if it has no pages."""
    size, paged = target.storage.size, [part for part in target.storage.parts[layer] if part.tokens_per_row]
    page = sum(-(-size.page_size // part.tokens_per_row) * part.nbytes for part in paged)
    pages = max(1, min(size.pages, _PIECE_BYTES // max(1, page)))
    return sorted({-(-pages // _SHORT_PIECES) * size.page_size, pages * size.page_size}) if paged else []


@contextlib.contextmanager
def _using(end: Endpoint, cache: SessionCache) -> Iterator[None]:
    """Locks a core, whose cache must still be there. An error inside makes the core start afresh."""
    with end.core.exclusive():  # which drops every cache, if the core's last user was interrupted
        was_dropped = cache.dropped
    if was_dropped:
        raise HandoverFailed("its pages were evicted")
    try:
        with end.core.exclusive():
            yield
            end.storage.require_intact()
    except LostPages as loss:
        end.core.note_loss(loss)
        raise HandoverFailed(str(loss.error)) from None


def _agreed(work: Callable[[], Result], has_collectives: bool) -> Result | _Failure:
    """Runs `work`. If it fails in any process, all of them get a failure in place of its result."""
    result: Any = None
    try:
        result, cause = work(), ""
    except Exception as error:
        cause = f"{type(error).__name__}: {one_line(error)}"
    causes = [each.decode() for each in host_channel.all_gather(cause.encode(errors="replace"))]
    if has_collectives and any(causes) and not all(causes):
        number, cause = next((number, each) for number, each in enumerate(causes) if each)
        raise DistributedError(
            f"a hand-over has failed in process {number}, for which the devices of the others now wait; "
            f"start them all again. The cause: {cause}"
        )
    return _Failure(next(filter(None, causes))) if any(causes) else result


def _result(outcome: Result | _Failure) -> Result:
    if isinstance(outcome, _Failure):
        raise HandoverFailed(outcome.cause)
    return outcome
