"""Moves a session's tokens, images and cache between an engine and an archive."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hla_jax.cache.session_cache import SessionCache
from hla_jax.engine.engine import Engine
from hla_jax.prompts.inputs import PromptReader, Span, Tokens
from hla_jax.prompts.pictures import Picture
from hla_jax.sessions.archive import Archive, Piece


def manifest_of(context: Tokens, cache: SessionCache | None) -> dict[str, Any]:
    images = [
        {"start": start, "size": each.size, "shape": each.pixels.shape} for start, each in context.images
    ]
    return {"tokens": len(context.ids), "computed": cache.tokens if cache else 0, "images": images}


def pieces_of(engine: Engine, context: Tokens, cache: SessionCache | None) -> Iterator[Piece]:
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
