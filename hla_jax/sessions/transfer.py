"""Moves a session's tokens, images and cache between an engine and an archive."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hla_jax.cache.layout import Part
from hla_jax.cache.session_cache import SessionCache
from hla_jax.cache.tiers.disk_pages import LostPages
from hla_jax.engine.core import EngineCore
from hla_jax.engine.storage import Storage
from hla_jax.errors import CapacityError
from hla_jax.prompts.inputs import PromptReader, Span, Tokens
from hla_jax.prompts.pictures import Picture
from hla_jax.sessions.archive import Archive, Piece


def manifest_of(context: Tokens, cache: SessionCache | None) -> dict[str, Any]:
    images = [
        {"start": start, "size": each.size, "shape": each.pixels.shape} for start, each in context.images
    ]
    return {"tokens": len(context.ids), "computed": cache.tokens if cache else 0, "images": images}


def pieces_of(engine: EngineCore, context: Tokens, cache: SessionCache | None) -> Iterator[Piece]:
    yield "tokens", np.array(context.ids, "<i4")
    for nth, span in enumerate(context.images):
        yield f"images/{nth}", span.picture.pixels
    if cache:
        for name, layer, nth, part in _named_parts(engine.runner.storage):
            yield from ((name, values) for values in _saved_pieces(engine, cache, layer, nth, part))


class EvictedPages(LostPages):
    """A session's cache was evicted during a save. The rest of the engine's cache is intact."""


def _saved_pieces(
    engine: EngineCore, cache: SessionCache, layer: int, nth: int, part: Part
) -> Iterator[np.ndarray]:
    """Reads one cache array in pieces, and unlocks the engine between them so that other requests go on."""
    storage = engine.runner.storage
    for piece in storage.pieces(layer, nth, cache.tokens) if part.tokens_per_row else [None]:
        with engine.exclusive():
            if not (dropped := cache.dropped):
                if piece:
                    values = storage.read_rows(layer, nth, cache.pages, piece)
                else:
                    values = storage.read_state(layer, nth, cache.state)
                storage.require_intact()
        if dropped:
            message = "other requests took the session's cache while it was being saved"
            raise EvictedPages(CapacityError(message))
        yield values


def read_context(archive: Archive, prompts: PromptReader) -> Tokens:
    manifest: Mapping[str, Any] = archive.manifest
    prompts.require_length(manifest["tokens"] - 1)  # the last may have been generated at the limit
    ids, spans = archive.array("tokens", (manifest["tokens"],), "<i4"), []
    if ((ids < 0) | (ids >= prompts.vocab_size)).any() or not 0 <= manifest["computed"] < max(1, len(ids)):
        raise ValueError("its tokens do not suit the model")
    for nth, image in enumerate(manifest["images"]):
        assert prompts.image_format
        pixels = archive.array(f"images/{nth}", tuple(image["shape"]), np.uint8)
        picture = Picture(tuple(image["size"]), len(pixels), pixels, prompts.image_format)
        spans.append(Span(image["start"], picture))
    return Tokens(ids.tolist(), spans)


def read_cache(archive: Archive, engine: EngineCore) -> SessionCache | None:
    """Loads the saved cache into the engine. Returns None if none was saved, or if there is no room."""
    storage, tokens = engine.runner.storage, archive.manifest["computed"]
    if not tokens or not (cache := engine.allocate_session(tokens)):
        return None
    try:
        for name, layer, nth, part in _named_parts(storage):
            if not part.tokens_per_row:
                state = archive.array(name, part.shape, "<f4")
                with engine.exclusive():
                    cache.state.setdefault(layer, []).append(storage.state_from_host(layer, nth, state))
                continue
            pieces = list(storage.pieces(layer, nth, tokens))
            saved = archive.pieces(name, list(map(len, pieces)), part.shape, storage.size.dtype)
            for piece, rows in zip(pieces, saved, strict=True):
                with engine.exclusive():
                    if not cache.dropped:
                        storage.write_rows(layer, nth, cache.pages, piece, rows)
                        storage.require_intact()
    except BaseException:
        del cache  # or the traceback would keep its pages held
        raise
    return cache


def _named_parts(storage: Storage) -> Iterator[tuple[str, int, int, Part]]:
    for layer, parts in enumerate(storage.parts):
        for nth, part in enumerate(parts):
            yield f"layers/{layer}/{nth}", layer, nth, part
