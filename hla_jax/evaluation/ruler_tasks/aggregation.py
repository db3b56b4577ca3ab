"""Aggregation: the words that a text has most often."""

import dataclasses
import itertools
import math
import random
import re
from collections.abc import Iterable
from typing import NamedTuple

from hla_jax.evaluation.ruler_tasks.task import Material, Problem
from hla_jax.evaluation.ruler_tasks.words import distinct, letters, shuffled_words

_COMMON_WORDS, _FREQUENT_WORDS = 10, 3
_LEAST_ENTRY_TOKENS = 3  # a number, its dot and a word


class Repeats(NamedTuple):
    """How often a list has each of its common words, and each of the others."""

    common: int
    rare: int


@dataclasses.dataclass(frozen=True)
class CommonWords:
    """A numbered list, after a worked example. The size counts its rare words."""

    repeats: Repeats
    example_repeats: Repeats
    example_words: int

    def __call__(self, rng: random.Random, size: int, material: Material) -> Problem:
        # Common and rare words come from one pool, so their look is no hint.
        pool = shuffled_words(rng, material.length // (_LEAST_ENTRY_TOKENS * self.repeats.rare))
        # Replies are scored by substring, so an answer must not be a part of any other word.
        common: list[str] = []
        while len(common) < _COMMON_WORDS:
            word = pool.pop()
            if not any(word in other or other in word for other in common):
                common.append(word)
        any_answer = re.compile("|".join(common))
        others = (word for word in pool if not any_answer.search(word))
        shown = list(itertools.islice(others, self.example_words))
        example = _word_list(rng, shown[:_COMMON_WORDS], shown[_COMMON_WORDS:], self.example_repeats)
        return _word_list(rng, common, itertools.islice(others, size), self.repeats).after_example(example)


def _word_list(rng: random.Random, common: list[str], rare: Iterable[str], repeats: Repeats) -> Problem:
    entries = common * repeats.common + list(rare) * repeats.rare
    rng.shuffle(entries)
    question = (
        "Some words in this list are repeated far more than the rest.\n\n"
        f"{' '.join(f'{number}. {word}' for number, word in enumerate(entries, 1))}\n\n"
        f"Question: Which {_COMMON_WORDS} words are repeated most?"
    )
    return Problem(question, [f"Answer: The {_COMMON_WORDS} words that are repeated most are"], common)


def frequent_words(rng: random.Random, size: int, material: Material) -> Problem:
    """The size counts words. That of rank k has a share of 1 / k² (Zipf's law), and the first is noise."""
    top_count = int(size * 6 / math.pi**2)  # the sum of all 1 / k² is π² / 6
    words = ["...", *distinct(lambda: letters(rng, 6), math.isqrt(top_count) - 1)]
    entries = [word for rank, word in enumerate(words, 1) for _ in range(top_count // rank**2)]
    rng.shuffle(entries)
    question = (
        "Count how often each made-up word occurs in this text. Dots are not words.\n\n"
        f"{' '.join(entries)}\n\n"
        f"Question: Which {_FREQUENT_WORDS} words occur most often?"
    )
    prefix = f"Answer: The {_FREQUENT_WORDS} words that occur most often are"
    return Problem(question, [prefix], words[1 : 1 + _FREQUENT_WORDS])
