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
# The escape of a high surrogate with no low one after it, or of a low one with no high one before it.
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u.)[c-fC-F][0-9a-fA-F]{2})"
)
_FORM_FIELDS = re.compile(r"(?a)[\w.%-]+=(?=.*?(?:\+|%[0-9A-F]{2}))[\w.~*%+&=-]+")


def read_json(data: bytes) -> Any:
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        _check_limits(data)
        return pydantic_core.from_json(_without_lone_surrogates(data), allow_inf_nan=False)
    except ValueError as cause:
        raise ApiError(400, "invalid_json", f"the body is not JSON: {cause}") from None


def _without_lone_surrogates(data: bytes) -> bytes:
    """Replaces half an escaped emoji by U+FFFD. JavaScript writes one when it cuts a string."""
    if b"\\ud" not in data and b"\\uD" not in data:
        return data
    # With escaped backslashes spelled by number, every backslash starts an escape.
    return _LONE_SURROGATE.sub(rb"\\ufffd", data.replace(b"\\\\", b"\\u005c"))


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


async def document_pieces(content_type: str, chunks: AsyncIterable[bytes]) -> AsyncIterator[str]:
    """Yields an uploaded document's text, and refuses a form, whose framing would become part of it."""
    kind, _, parameters = content_type.lower().partition(";")
    if kind.startswith("multipart/") or "boundary=" in parameters:
        raise _form_refusal()
    # `curl --data-binary` gives plain text this type too, so only the text can tell.
    may_be_form = kind.strip() == "application/x-www-form-urlencoded"
    async for piece in text_pieces(chunks):
        if may_be_form and _FORM_FIELDS.fullmatch(piece):
            raise _form_refusal()
        may_be_form = False
        yield piece


def _form_refusal() -> ApiError:
    reason = "the body is a form; send the text itself, as `curl -T FILE` does, or as text/plain"
    return ApiError(415, "not_text", reason)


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
