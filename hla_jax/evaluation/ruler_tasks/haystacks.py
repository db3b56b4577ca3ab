"""Hides facts in a text."""

import itertools
import random
import re
from collections.abc import Sequence

NOISE = "The tide comes in. The tide goes out. A bell rings twice. Nobody is at the door.\n"
_SENTENCE_END, _WORD_END = re.compile(r"[.!?]\s|[\n\u3002]"), re.compile(r"\s")
_BREAK_REACH, _LONGEST_WORD = 200, 20  # in characters


def hide(facts: Sequence[str], haystack: str, characters: int, rng: random.Random) -> str:
    """Takes a stretch of the haystack, and puts the facts at random breaks in it, in their order."""
    stretch = _stretch(haystack, _next_break(haystack, rng.randrange(len(haystack))), characters)
    places = sorted(_next_break(stretch, int(rng.random() * len(stretch))) for _ in facts)
    *before, rest = (stretch[start:end] for start, end in itertools.pairwise([0, *places, len(stretch)]))
    return "".join(_with_space(text) + fact for text, fact in zip(before, facts, strict=True)) + rest


def _stretch(text: str, start: int, characters: int) -> str:
    """Returns up to so many characters of a text that repeats, without cutting the last word."""
    stretch = text[start : start + characters]
    repeats, rest = divmod(characters - len(stretch), len(text))
    stretch += text * repeats + text[:rest]
    last_space = stretch.rfind(" ", -_LONGEST_WORD)
    return stretch[:last_space] if last_space > 0 else stretch


def _next_break(text: str, place: int) -> int:
    """Returns the end of the sentence, or else of the word, if either is near."""
    for pattern in _SENTENCE_END, _WORD_END:
        if match := pattern.search(text, place, place + _BREAK_REACH):
            return match.end()
    return len(text) if len(text) - place <= _LONGEST_WORD else place


def _with_space(text: str) -> str:
    return text if not text or text[-1].isspace() else f"{text} "
