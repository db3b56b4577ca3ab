"""Variable tracking: a chain of assignments, which is scattered through noise."""

import random

from hla_jax.evaluation.retrieval import pass_key
from hla_jax.evaluation.ruler_tasks.haystacks import NOISE, hide
from hla_jax.evaluation.ruler_tasks.task import Material, Problem
from hla_jax.evaluation.ruler_tasks.words import distinct, letters

_VARIABLES = 5


def variable_tracking(rng: random.Random, size: int, material: Material) -> Problem:
    """The size counts characters. The example's names are shorter, so that none is also an answer."""
    example_value, value = distinct(lambda: pass_key(rng), 2)
    example = _chain(rng, example_value, name_letters=3, characters=2 * len(NOISE))
    return _chain(rng, value, name_letters=5, characters=size).after_example(example)


def _chain(rng: random.Random, value: str, name_letters: int, characters: int) -> Problem:
    names = distinct(lambda: letters(rng, name_letters).upper(), _VARIABLES)
    steps = [f"LET {name} = {source}\n" for name, source in zip(names, [value, *names[:-1]], strict=True)]
    question = (
        "Follow the assignments that are scattered through this text.\n\n"
        f"{hide(steps, NOISE, characters, rng).strip()}\n\n"
        f"Question: Which variables end up holding {value}?"
    )
    return Problem(question, [f"Answer: The {_VARIABLES} variables that hold {value} are"], names)
