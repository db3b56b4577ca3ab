"""Fits a generated task to a length in tokens."""

import functools
import random
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hla_jax.errors import ConfigError
from hla_jax.evaluation.reasoning import without_reasoning
from hla_jax.evaluation.ruler_tasks import TASKS
from hla_jax.evaluation.ruler_tasks.task import Material, Task
from hla_jax.prompts.tokenizer import Tokenizer

LONGEST = 2**22
_FULL_FORM_FROM = 4096  # in tokens; see `Task.short_form`
_SAMPLES = 16  # of a task at its least size, to find its least length
_DRAWS = 1000  # near the least length, a draw's own words may be too long
_SLACK = 0.002  # the share of its room that a prompt may leave empty
_GROWTH = 64  # the largest factor between one tried size and the next


class TaskPrompt(NamedTuple):
    sequences: list[list[int]]  # one for each answer prefix
    answers: list[str]
    reply_tokens: int

    @property
    def tokens(self) -> int:
        return max(map(len, self.sequences))


class PromptWriter:
    """Writes prompts that depend only on the tokenizer, the haystack and the seed.

    As in RULER, a length counts the prompt and the room for its reply.
    """

    def __init__(self, tokenizer: Tokenizer, haystack: str, seed: int, chat: bool = False) -> None:
        self._tokenizer, self._haystack, self._seed, self._chat = tokenizer, haystack, int(seed), chat
        self._least: dict[Task, int] = {}

    def least_length(self, name: str) -> int:
        return self._least_length(TASKS[name].short_form or TASKS[name])

    def require_room(self, names: Iterable[str], length: int, option: str) -> None:
        if short := {name: least for name in names if (least := self.least_length(name)) > length}:
            needs = ", ".join(f"{name} needs {least}" for name, least in short.items())
            raise ConfigError(
                f"{length} tokens are too few with this tokenizer: {needs}. Raise --{option} ({option}=) to "
                f"{max(short.values())}, or choose other --tasks (tasks=)"
            )

    def prompt(self, name: str, length: int, trial: int) -> TaskPrompt:
        task = TASKS[name]
        if task.short_form and length < max(_FULL_FORM_FROM, self._least_length(task)):
            task = task.short_form
        for draw in range(_DRAWS):
            seed = f"{self._seed} {name} {length} {trial} {draw}"
            write = functools.partial(self._written, task, seed, length)
            if prompt := _fitted(write, task.least_size, length - task.reply_tokens):
                return prompt
        raise ConfigError(f"{length} tokens are too few for {name} with this tokenizer")

    def _least_length(self, task: Task) -> int:
        if task not in self._least:
            samples = (self._written(task, str(nth), 0, task.least_size) for nth in range(_SAMPLES))
            self._least[task] = max(each.tokens for each in samples) + task.reply_tokens
        return self._least[task]

    def _written(self, task: Task, seed: str, length: int, size: int) -> TaskPrompt:
        problem = task.write(random.Random(seed), size, Material(self._haystack, length))
        sequences = [self._encoded(problem.question, prefix) for prefix in problem.answer_prefixes]
        return TaskPrompt(sequences, problem.answers, task.reply_tokens)

    def _encoded(self, question: str, prefix: str) -> list[int]:
        tokenizer = self._tokenizer
        if not self._chat:
            return tokenizer.start_ids + tokenizer.encode(f"{question}\n{prefix}")
        chat = tokenizer.encode_chat([{"role": "user", "content": question}], thinking=False)
        ids = without_reasoning(tokenizer, chat)
        return ids + tokenizer.vocabulary.encode_after(ids[-1], [prefix])


class _Trial(NamedTuple):
    size: int
    tokens: int


def _fitted(write: Callable[[int], TaskPrompt], least_size: int, room: int) -> TaskPrompt | None:
    """Returns a prompt within 0.2% of `room`, or within one unit of filler; None if the least is too long.

    Tokens grow almost in proportion to the size, so interpolation takes a few steps at any length.
    """
    best = write(least_size)
    if best.tokens > room:
        return None
    least = fitting = _Trial(least_size, best.tokens)
    too_long: _Trial | None = None
    while fitting.tokens < room * (1 - _SLACK):
        largest = too_long.size - 1 if too_long else (fitting.size + 1) * _GROWTH
        size = min(_interpolated(fitting, too_long or least, room * (1 - _SLACK / 2)), largest)
        if size == fitting.size:
            break
        if size > _GROWTH * room:
            raise ConfigError("the tokenizer makes almost no tokens of this text; choose another --haystack")
        prompt = write(size)
        if prompt.tokens <= room:
            best, fitting = prompt, _Trial(size, prompt.tokens)
        else:
            too_long = _Trial(size, prompt.tokens)
    return best


def _interpolated(fitting: _Trial, other: _Trial, tokens: float) -> int:
    """Returns a size above the fitting one: that at which the line through both trials reaches `tokens`."""
    slope = (other.tokens - fitting.tokens) / (other.size - fitting.size) if other != fitting else 0
    return fitting.size + (max(int((tokens - fitting.tokens) / slope), 1) if slope > 0 else _GROWTH)
