"""Finds where each token starts in a completion's text."""

import bisect
import codecs
import itertools
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from hla_jax.prompts.vocabulary import Vocabulary


class Offsets:
    """Follows a text as its tokens are decoded. The text begins at `start`."""

    def __init__(self, start: int = 0) -> None:
        self._length, self._decoder = start, codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, data: bytes) -> int:
        """Takes the next token's bytes, and returns the place of the character that has the first of them."""
        self._length += len(self._decoder.decode(data[:1]))
        unfinished = self._decoder.getstate()[0].decode(errors="replace")
        offset = self._length + len(unfinished) - bool(data or unfinished)
        self._length += len(self._decoder.decode(data[1:]))
        return offset


class Echo(NamedTuple):
    """A prompt as it is written before its reply."""

    text: str = ""
    offsets: Sequence[int] = ()
    trimmed: int | None = None  # the position of a token whose leading space is not in the text


def echo_of(vocabulary: Vocabulary | None, ids: Sequence[int], given: str | None) -> Echo:
    """Places a prompt's tokens in the `given` text, or in their own if there is none or they differ."""
    pieces = [vocabulary.token_bytes(token, True) if vocabulary else b"" for token in ids]
    text, trimmed = b"".join(pieces).decode(errors="replace"), None
    if given is None:
        gained_space = vocabulary and vocabulary.adds_space and text.startswith(" ")
    else:
        gained_space = _leading_spaces(text) > _leading_spaces(given) and text.startswith(" ")
    if gained_space:
        trimmed = next(position for position, piece in enumerate(pieces) if piece)
        text, pieces[trimmed] = text[1:], pieces[trimmed][1:]
    offsets = list(map(Offsets().add, pieces))
    if given is not None and given != text and (moved := _moved(offsets, text, given)) is not None:
        return Echo(given, moved, trimmed)
    return Echo(text, offsets, trimmed)


def _moved(offsets: Sequence[int], text: str, given: str) -> list[int] | None:
    """Moves offsets from a text to another Unicode form of it. Returns None if `given` is no such form."""
    ours, theirs = (list(map(_decomposed, each)) for each in (text, given))
    if sorted("".join(ours)) != sorted("".join(theirs)):  # normalising may reorder accents
        return None
    old, new = (list(itertools.accumulate(map(len, each), initial=0)) for each in (ours, theirs))
    return [bisect.bisect_right(new, old[offset]) - 1 for offset in offsets]


def _decomposed(character: str) -> str:
    return " " if character == "▁" else unicodedata.normalize("NFKD", character)  # SentencePiece's space


def _leading_spaces(text: str) -> int:
    return sum(1 for _ in itertools.takewhile(lambda character: _decomposed(character)[0] == " ", text))
