"""Reads request bodies: JSON within size limits, and streamed text in pieces."""

import codecs
import io
import json
import re
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import numpy as np
import pydantic_core

from hla_jax.errors import PromptError
from hla_jax.server import settings
from hla_jax.server.errors import ApiError

PIECE_CHARACTERS = 1 << 15
# Where tokenizers start a new word anyway.
_WORD_START = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)")
_NOT_PUNCTUATION, _AS_SQUARE = bytes(set(range(256)) - set(b'[]{}",')), bytes.maketrans(b"{}", b"[]")


def read_json(data: bytes) -> Any:
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        _check_limits(data)
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError as cause:
        raise ApiError(400, "invalid_json", f"the body is not JSON: {cause}") from None


def _check_limits(data: bytes) -> None:
    """Checks the limits by counting punctuation: parsing millions of values would stall every stream."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_AS_SQUARE, _NOT_PUNCTUATION)
    _require_at_most(marks.count(b'"') // 2, settings.MAX_STRINGS, "strings")
    marks = b"".join(marks.split(b'"')[::2])
    _require_at_most(marks.count(b","), settings.MAX_VALUES, "values")
    _require_at_most(marks.count(b"["), settings.MAX_CONTAINERS, "arrays and objects")
    steps = np.frombuffer(marks.replace(b",", b""), np.uint8) == ord("[")
    _require_at_most(int(np.cumsum(2 * steps - 1).max(initial=0)), settings.MAX_NESTING, "levels of nesting")


def _require_at_most(count: int, most: int, what: str) -> None:
    if count > most:
        raise ApiError(400, "too_complex", f"the body has {count:,} {what}, past the limit of {most:,}")


async def text_pieces(chunks: AsyncIterable[bytes]) -> AsyncIterator[str]:
    """Decodes UTF-8, or UTF-16 with a BOM, with universal newlines. The cuts depend only on the text."""
    held = ""
    async for text in _decoded(chunks):
        held += text
        while len(held) > 2 * PIECE_CHARACTERS + 1:
            word = _WORD_START.search(held, PIECE_CHARACTERS, 2 * PIECE_CHARACTERS)
            cut = word.start() if word else 2 * PIECE_CHARACTERS
            yield held[:cut]
            held = held[cut:]
    yield held


async def _decoded(chunks: AsyncIterable[bytes]) -> AsyncIterator[str]:
    start, decoder = b"", None
    try:
        async for chunk in chunks:
            if decoder is None:
                if len(start := start + chunk) < len(codecs.BOM_UTF16):
                    continue
                is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                characters = codecs.getincrementaldecoder("utf-16" if is_utf16 else "utf-8-sig")()
                decoder, chunk = io.IncrementalNewlineDecoder(characters, translate=True), start
            yield decoder.decode(chunk)
        yield decoder.decode(b"", final=True) if decoder else start.decode().replace("\r", "\n")
    except UnicodeDecodeError:
        raise PromptError("the document is not UTF-8 text; save it as UTF-8") from None
