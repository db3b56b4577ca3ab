"""Retrieval: the values of some keys, which are hidden in a haystack."""

import dataclasses
import random
import uuid
from collections.abc import Callable, Sequence
from typing import Literal

from hla_jax.evaluation.ruler_tasks.haystacks import NOISE, hide
from hla_jax.evaluation.ruler_tasks.task import Material, Problem
from hla_jax.evaluation.ruler_tasks.words import distinct, letters, word_pair

_LOOKUP_PAIRS = 20


def random_number(rng: random.Random) -> str:
    return str(rng.randrange(10**6, 10**7))


def random_uuid(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


@dataclasses.dataclass(frozen=True)
class Needles:
    """RULER's `niah` tasks. The size counts characters, or lines in a haystack of other needles."""

    haystack: Literal["prose", "noise", "needles"]
    keys: int = 1
    values_per_key: int = 1
    queries: int = 1
    draw_key: Callable[[random.Random], str] = word_pair
    draw_value: Callable[[random.Random], str] = random_number

    def __call__(self, rng: random.Random, size: int, material: Material) -> Problem:
        keys = distinct(lambda: self.draw_key(rng), self.keys)
        values = distinct(lambda: self.draw_value(rng), self.keys * self.values_per_key)
        needles = [self._needle(keys[nth // self.values_per_key], value) for nth, value in enumerate(values)]
        rng.shuffle(needles)
        if self.haystack == "needles":
            place = round(rng.random() * size)
            others = self._other_needles(rng, size, keys, values)
            text = "\n".join(others[:place] + needles + others[place:])
        else:
            haystack = NOISE if self.haystack == "noise" else material.haystack
            text = hide([f"{needle} " for needle in needles], haystack, size, rng)
        asked, answers = _listed(keys[: self.queries]), values[: self.queries * self.values_per_key]
        codes, verb = ("codes", "are") if len(answers) > 1 else ("code", "is")
        question = (
            f"Read this text, and note each locker code in it.\n\n{text}\n\n"
            f"Question: What {verb} the locker {codes} for {asked}?"
        )
        return Problem(question, [f"Answer: The locker {codes} for {asked} {verb}"], answers)

    def _needle(self, key: str, value: str) -> str:
        return f"{'The' if self.values_per_key == 1 else 'One'} locker code for {key} is {value}."

    def _other_needles(self, rng: random.Random, count: int, keys: list[str], values: list[str]) -> list[str]:
        others: list[str] = []
        while len(others) < count:
            key, value = self.draw_key(rng), self.draw_value(rng)
            if key not in keys and value not in values:
                others.append(self._needle(key, value))
        return others


@dataclasses.dataclass(frozen=True)
class Lookups:
    """The form that the demo model knows: `abc=123`. It gives one value in a reply."""

    queries: int

    def __call__(self, rng: random.Random, size: int, material: Material) -> Problem:
        keys = distinct(lambda: letters(rng, 3), _LOOKUP_PAIRS)
        values = [f"{value:03}" for value in rng.sample(range(1000), _LOOKUP_PAIRS)]
        pairs = [f"{key}={value} " for key, value in zip(keys, values, strict=True)]
        haystack = material.haystack.replace("=", ":")  # or it might hold a second value for a key
        text = hide(rng.sample(pairs, len(pairs)), haystack, size, rng)
        return Problem(text, [f"{key}=" for key in keys[: self.queries]], values[: self.queries])


def _listed(words: Sequence[str]) -> str:
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last
