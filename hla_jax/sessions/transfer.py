"""Moves a session's tokens, images, messages and cache between an engine and an archive."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hla_jax.engine.engine import Engine
from hla_jax.engine.options import cache_dtype_for
from hla_jax.prompts.inputs import PromptReader, Span, Tokens
from hla_jax.prompts.pictures import Picture
from hla_jax.sessions import history
from hla_jax.sessions.archive import Archive, Piece
from hla_jax.sessions.state import SessionState

_MESSAGES = "messages.json"


def manifest_of(engine: Engine, state: SessionState) -> dict[str, Any]:
    context, cache, messages = state
    images = [
        {"start": start, "size": each.size, "shape": each.pixels.shape} for start, each in context.images
    ]
    manifest = {"tokens": len(context.ids), "computed": cache.tokens if cache else 0, "images": images}
    if engine.config.cache_bits:
        manifest["cache_dtype"] = cache_dtype_for(engine.config, engine.model.backend)
    return manifest | ({"message_bytes": len(history.to_json(messages, context.images))} if messages else {})


def pieces_of(engine: Engine, state: SessionState) -> Iterator[Piece]:
    context, cache, messages = state
    if messages:
        yield _MESSAGES, np.frombuffer(history.to_json(messages, context.images), np.uint8)
    yield "tokens", np.array(context.ids, "<i4")
    for nth, span in enumerate(context.images):
        yield f"images/{nth}", span.picture.pixels
    if cache:
        yield from engine.export_cache(cache)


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


def read_messages(archive: Archive, context: Tokens) -> history.History:
    if not (size := archive.manifest.get("message_bytes")):
        return ()
    return history.from_json(archive.array(_MESSAGES, (size,), np.uint8).tobytes(), context.images)
