"""What a generated task is."""

import dataclasses
import random
from collections.abc import Callable
from typing import NamedTuple


class Problem(NamedTuple):
    question: str
    answer_prefixes: list[str]
    """How the reply starts. Where there are several, the model continues each by itself."""
    answers: list[str]

    def after_example(self, example: "Problem") -> "Problem":
        solved = f"{example.question}\n{example.answer_prefixes[0]} {', '.join(example.answers)}."
        return self._replace(question=f"{solved}\n\n{self.question}")


class Material(NamedTuple):
    haystack: str
    length: int  # of the whole prompt, in tokens


@dataclasses.dataclass(frozen=True)
class Task:
    write: Callable[[random.Random, int, Material], Problem]
    """Takes a size: the amount of filler, in a unit of its own, such as characters or lines."""
    reply_tokens: int = 128
    least_size: int = 0
    short_form: "Task | None" = None
    """It is used below 4,096 tokens, and wherever the full form does not fit."""
