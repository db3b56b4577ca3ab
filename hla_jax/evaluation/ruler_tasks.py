"""Writes problems of the kinds in RULER (Hsieh et al., 2024), with its parameters and our own wording.

Each writer draws its answers first and its filler last, so that `size` changes nothing but the filler.
"""

import dataclasses
import functools
import itertools
import math
import random
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from hla_jax.evaluation import retrieval
from hla_jax.evaluation.ruler_words import letters, shuffled_words, word_pair

Draw = Callable[[random.Random], str]
_NOISE = "The tide comes in. The tide goes out. A bell rings twice. Nobody is at the door.\n"
_BREAKS = re.compile(r"[.!?]\s|[\n\u3002]"), re.compile(r"\s")
_BREAK_REACH, _LONGEST_WORD = 200, 20  # in characters
_VARIABLES, _COMMON_WORDS, _FREQUENT_WORDS, _PAIRS = 5, 10, 3, 20


class Problem(NamedTuple):
    question: str
    answer_prefixes: list[str]
    """How the reply starts. Where there are several, the model continues each by itself."""
    answers: list[str]


class Material(NamedTuple):
    haystack: str
    length: int  # of the whole prompt, in tokens


@dataclasses.dataclass(frozen=True)
class Task:
    write: Callable[[random.Random, int, Material], Problem]
    """Takes the amount of filler, in a unit of its own, such as characters or lines."""
    reply_tokens: int
    least_size: int = 0
    short_form: "Task | None" = None
    """It is used below 4,096 tokens, and wherever the full form does not fit."""


def _number(rng: random.Random) -> str:
    return str(rng.randrange(10**6, 10**7))


def _uuid(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def _distinct(draw: Callable[[], str], count: int) -> list[str]:
    drawn: dict[str, None] = {}
    while len(drawn) < count:
        drawn[draw()] = None
    return list(drawn)


def _hidden_in(text: str, facts: Sequence[str], rng: random.Random, characters: int) -> str:
    """Takes a stretch of `text`, which repeats, and puts the facts at random breaks in it, in their order."""
    start, depths = _next_break(text, rng.randrange(len(text))), [rng.random() for _ in facts]
    stretch = text[start : start + characters]
    repeats, rest = divmod(characters - len(stretch), len(text))
    stretch += text * repeats + text[:rest]
    stretch = stretch[: max(stretch.rfind(" ", -_LONGEST_WORD), 0) or None]  # so that no word is cut
    cuts = [0, *sorted(_next_break(stretch, int(depth * len(stretch))) for depth in depths), len(stretch)]
    pieces = [stretch[begin:end] for begin, end in itertools.pairwise(cuts)]
    spaced = (piece + " " * bool(piece[-1:].strip()) for piece in pieces[:-1])
    return "".join(piece + fact for piece, fact in zip(spaced, facts, strict=True)) + pieces[-1]


def _next_break(text: str, place: int) -> int:
    """Returns the end of the sentence, or else of the word, if either is near."""
    found = (pattern.search(text, place, place + _BREAK_REACH) for pattern in _BREAKS)
    otherwise = len(text) if len(text) - place <= _LONGEST_WORD else place
    return next((match.end() for match in found if match), otherwise)


@dataclasses.dataclass(frozen=True)
class _Needles:
    haystack: str = "prose"  # or "noise", or "needles"
    keys: int = 1
    values: int = 1  # for each key
    queries: int = 1
    key: Draw = word_pair
    value: Draw = _number

    def __call__(self, rng: random.Random, size: int, material: Material) -> Problem:
        keys = _distinct(lambda: self.key(rng), self.keys)
        values = _distinct(lambda: self.value(rng), self.keys * self.values)
        needle = ("The" if self.values == 1 else "One") + " locker code for {} is {}."
        needles = [needle.format(keys[nth // self.values], value) for nth, value in enumerate(values)]
        rng.shuffle(needles)
        if self.haystack == "needles":
            place = round(rng.random() * size)
            others = ((self.key(rng), self.value(rng)) for _ in itertools.count())
            unlike = (needle.format(key, x) for key, x in others if key not in keys and x not in values)
            lines = list(itertools.islice(unlike, size))
            text = "\n".join(lines[:place] + needles + lines[place:])
        else:
            haystack = _NOISE if self.haystack == "noise" else material.haystack
            text = _hidden_in(haystack, [f"{each} " for each in needles], rng, size)
        *first, last = keys[: self.queries]
        asked, answers = (
            f"{', '.join(first)} and {last}" if first else last,
            values[: self.queries * self.values],
        )
        codes, verb = ("codes", "are") if answers[1:] else ("code", "is")
        question = (
            f"Read this text, and note each locker code in it.\n\n{text}\n\n"
            f"Question: What {verb} the locker {codes} for {asked}?"
        )
        return Problem(question, [f"Answer: The locker {codes} for {asked} {verb}"], answers)


def _after_example(example: Problem, problem: Problem) -> Problem:
    solved = f"{example.question}\n{example.answer_prefixes[0]} {', '.join(example.answers)}."
    return problem._replace(question=f"{solved}\n\n{problem.question}")


def _variable_tracking(rng: random.Random, size: int, material: Material) -> Problem:
    def chain(value: str, name_letters: int, characters: int) -> Problem:
        names = _distinct(lambda: letters(rng, name_letters).upper(), _VARIABLES)
        steps = [f"LET {name} = {source}\n" for name, source in zip(names, [value, *names[:-1]], strict=True)]
        question = (
            "Follow the assignments that are scattered through this text.\n\n"
            f"{_hidden_in(_NOISE, steps, rng, characters).strip()}\n\n"
            f"Question: Which variables end up holding {value}?"
        )
        return Problem(question, [f"Answer: The {_VARIABLES} variables that hold {value} are"], names)

    first, second = _distinct(lambda: retrieval.pass_key(rng), 2)
    return _after_example(chain(first, 3, 2 * len(_NOISE)), chain(second, 5, size))


class _Repeats(NamedTuple):
    common: int
    rare: int


def _common_words(
    repeats: _Repeats,
    example: _Repeats,
    example_words: int,
    rng: random.Random,
    size: int,
    material: Material,
) -> Problem:
    def listing(common: list[str], rare: Iterable[str], times: _Repeats) -> Problem:
        entries = common * times.common + list(rare) * times.rare
        rng.shuffle(entries)
        question = (
            "Some words in this list are repeated far more than the rest.\n\n"
            f"{' '.join(f'{number}. {word}' for number, word in enumerate(entries, 1))}\n\n"
            f"Question: Which {_COMMON_WORDS} words are repeated most?"
        )
        return Problem(question, [f"Answer: The {_COMMON_WORDS} words that are repeated most are"], common)

    # An entry takes at least 3 tokens. Common and rare words come from one pool, so their look is no hint.
    pool = shuffled_words(rng, material.length // (3 * repeats.rare))
    common: list[str] = []
    while len(common) < _COMMON_WORDS:
        word = pool.pop()
        common += [word] * all(word not in other and other not in word for other in common)
    has_answer = re.compile("|".join(common)).search
    others = (word for word in pool if not has_answer(word))
    shown = list(itertools.islice(others, example_words))
    solved = listing(shown[:_COMMON_WORDS], shown[_COMMON_WORDS:], example)
    return _after_example(solved, listing(common, itertools.islice(others, size), repeats))


def _frequent_words(rng: random.Random, size: int, material: Material) -> Problem:
    """The word of rank k has a share of 1 / k² (Zipf's law), and the first is noise."""
    top = int(size * 6 / math.pi**2)
    words = ["...", *_distinct(lambda: letters(rng, 6), math.isqrt(top) - 1)]
    entries = [word for rank, word in enumerate(words, 1) for _ in range(top // rank**2)]
    rng.shuffle(entries)
    question = (
        "Count how often each made-up word occurs in this text. Dots are not words.\n\n"
        f"{' '.join(entries)}\n\n"
        f"Question: Which {_FREQUENT_WORDS} words occur most often?"
    )
    prefix = f"Answer: The {_FREQUENT_WORDS} words that occur most often are"
    return Problem(question, [prefix], words[1 : 1 + _FREQUENT_WORDS])


def _lookups(queries: int, rng: random.Random, size: int, material: Material) -> Problem:
    """The form that the demo model knows: `abc=123`. It gives one value in a reply."""
    keys = _distinct(lambda: letters(rng, 3), _PAIRS)
    values = [f"{value:03}" for value in rng.sample(range(1000), _PAIRS)]
    pairs = rng.sample([f"{key}={value} " for key, value in zip(keys, values, strict=True)], _PAIRS)
    haystack = material.haystack.replace("=", ":")  # or it might hold a second value for a key
    text = _hidden_in(haystack, pairs, rng, size)
    return Problem(text, [f"{key}=" for key in keys[:queries]], values[:queries])


_SHORT_LIST = Task(functools.partial(_common_words, _Repeats(6, 1), _Repeats(3, 1), 20), 120, 10)
TASKS = {
    "niah_single_1": Task(_Needles("noise"), 128),
    "niah_single_2": Task(_Needles(), 128),
    "niah_single_3": Task(_Needles(value=_uuid), 128),
    "niah_multikey_1": Task(_Needles(keys=4), 128),
    "niah_multikey_2": Task(_Needles("needles"), 128, 1),
    "niah_multikey_3": Task(_Needles("needles", key=_uuid, value=_uuid), 128, 1),
    "niah_multivalue": Task(_Needles(values=4), 128),
    "niah_multiquery": Task(_Needles(keys=4, queries=4), 128),
    "vt": Task(_variable_tracking, 30),
    "cwe": Task(functools.partial(_common_words, _Repeats(30, 3), _Repeats(10, 3), 40), 120, 10, _SHORT_LIST),
    "fwe": Task(_frequent_words, 50, 80),  # with fewer words, the third and the fourth may tie
    "lookup_multikey": Task(functools.partial(_lookups, 1), 4),
    "lookup_multiquery": Task(functools.partial(_lookups, 4), 4),
}
