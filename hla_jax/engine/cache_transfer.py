"""Copies a session's KV cache and recurrent state out of an engine, and into one."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from hla_jax.cache.layout import Part
from hla_jax.cache.session_cache import SessionCache
from hla_jax.cache.tiers.disk_pages import LostPages
from hla_jax.engine.core import EngineCore
from hla_jax.errors import CapacityError
from pallas_kernels.pages import in_float32, pool_of
from pallas_kernels.scaled_rows import CODE_DTYPES


class EvictedPages(LostPages):
    """A session's cache was evicted during a save. The rest of the engine's cache is intact."""


class SavedArrays(Protocol):
    """Reads what `export_cache` yielded, by name."""

    @property
    def cache_dtype(self) -> str | None:
        """The form of its scaled rows. Without one, 8-bit rows are FP8 without scales."""

    def __contains__(self, name: str) -> bool: ...

    def array(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray: ...

    def pieces(
        self, name: str, counts: list[int], row: tuple[int, ...], dtype: Any
    ) -> Iterator[np.ndarray]: ...


class _Zeros:
    cache_dtype = None

    def __contains__(self, name: str) -> bool:
        return True

    def array(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        return np.zeros(shape, dtype)

    def pieces(self, name: str, counts: list[int], row: tuple[int, ...], dtype: Any) -> Iterator[np.ndarray]:
        return (np.zeros((count, *row), dtype) for count in counts)


def export_cache(core: EngineCore, cache: SessionCache) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each array in named pieces, and unlocks the engine between them so that other requests go on."""
    storage = core.runner.storage
    for name, layer, nth, part in _named_parts(core):
        for piece in storage.pieces(layer, nth, cache.tokens) if part.tokens_per_row else [None]:
            with core.exclusive():
                if not (dropped := cache.dropped):
                    if piece:
                        values = storage.read_rows(cache.rank, layer, nth, cache.pages, piece)
                    else:
                        values = storage.read_state(cache.rank, layer, nth, cache.state)
                    storage.require_intact()
            if dropped:
                message = "other requests took the session's cache while it was being saved"
                raise EvictedPages(CapacityError(message))
            if part.is_ring:  # rows that the session has not reached are those of the slot's last owner
                values = np.concatenate([values[: cache.tokens], np.zeros_like(values[cache.tokens :])])
            yield name, values


def import_cache(core: EngineCore, tokens: int, saved: SavedArrays) -> SessionCache | None:
    """Loads the cache of so many tokens. Returns None if there are none, or if there is no room."""
    storage = core.runner.storage
    if not tokens or not (cache := core.allocate_session(tokens)):
        return None
    try:
        for name, layer, nth, part in _named_parts(core):
            # A session that was saved without this draft has no cache for it, which costs only acceptance.
            source = saved if layer in storage.model_layers or name in saved else _Zeros()
            if not part.tokens_per_row:
                state = source.array(name, part.shape, part.dtype)
                with core.exclusive():
                    cache.state.setdefault(layer, []).append(
                        storage.state_from_host(cache.rank, layer, nth, state)
                    )
                continue
            pieces = list(storage.pieces(layer, nth, tokens))
            arrays = _saved_rows(source, name, list(map(len, pieces)), part)
            for piece, rows in zip(pieces, arrays, strict=True):
                with core.exclusive():
                    if not cache.dropped:
                        storage.write_rows(cache.rank, layer, nth, cache.pages, piece, rows)
                        storage.require_intact()
    except BaseException:
        del cache  # or the traceback would keep its pages held
        raise
    return cache


def _saved_rows(saved: SavedArrays, name: str, counts: list[int], part: Part) -> Iterator[np.ndarray]:
    """Reads rows in the engine's form. Those in another 8-bit form are rounded to it anew."""
    if not (ours := part.scaled):
        return saved.pieces(name, counts, part.shape, part.dtype)
    theirs: Any = np.uint8
    if saved.cache_dtype is None:
        pieces = saved.pieces(name, counts, (*part.shape[:-1], ours.width), theirs)
    else:
        theirs = dataclasses.replace(ours, codes=CODE_DTYPES[saved.cache_dtype])
        pieces = saved.pieces(name, counts, part.shape, theirs.codes)
    return pieces if ours == theirs else (ours.encode(in_float32(pool_of(rows, theirs))) for rows in pieces)


def _named_parts(core: EngineCore) -> Iterator[tuple[str, int, int, Part]]:
    """A draft's arrays are named after its hook points and their shapes, so other drafts skip them."""
    storage, points = core.runner.storage, core.speculation.draft.hook_points if core.speculation else ()
    shapes = [[part.shape for part in storage.parts[layer]] for layer in storage.draft_layers]
    draft = "draft-" + hashlib.sha256(json.dumps([points, shapes]).encode()).hexdigest()[:8]
    for folder, layers in (("layers", storage.model_layers), (draft, storage.draft_layers)):
        for number, layer in enumerate(layers):
            for nth, part in enumerate(storage.parts[layer]):
                yield f"{folder}/{number}/{nth}", layer, nth, part
