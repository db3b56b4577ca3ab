"""Fits a generated task to a length in tokens, and has a model answer it."""

import functools
import itertools
import random
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from hla_jax.engine.completion import Completion
from hla_jax.errors import ConfigError
from hla_jax.evaluation.journal import Row
from hla_jax.evaluation.reasoning import without_reasoning
from hla_jax.evaluation.ruler_tasks import TASKS, Material, Problem, Task
from hla_jax.evaluation.scoring.matching import ruler_score
from hla_jax.llm import LLM
from hla_jax.prompts import kimi_chat
from hla_jax.prompts.tokenizer import Tokenizer

LONGEST = 2**22
_FULL_FORM_FROM, _SAMPLES, _DRAWS, _SLACK, _GROWTH = 4096, 16, 1000, 0.002, 64
_STOP = kimi_chat.CLOSE  # in that chat format, more markup follows the answer before the stop token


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
        for draw in range(_DRAWS):  # near the least length, a draw's own words may be too long
            write = functools.partial(
                self._written, task, f"{self._seed} {name} {length} {trial} {draw}", length
            )
            if prompt := _fitted(write, task.least_size, length - task.reply_tokens):
                return prompt
        raise ConfigError(f"{length} tokens are too few for {name} with this tokenizer")

    def _least_length(self, task: Task) -> int:
        if task not in self._least:
            samples = (self._written(task, str(nth), 0, task.least_size) for nth in range(_SAMPLES))
            self._least[task] = max(each.tokens for each in samples) + task.reply_tokens
        return self._least[task]

    def _written(self, task: Task, seed: str, length: int, size: int) -> TaskPrompt:
        problem: Problem = task.write(random.Random(seed), size, Material(self._haystack, length))
        sequences = [self._encoded(problem.question, prefix) for prefix in problem.answer_prefixes]
        return TaskPrompt(sequences, problem.answers, task.reply_tokens)

    def _encoded(self, question: str, prefix: str) -> list[int]:
        tokenizer = self._tokenizer
        if not self._chat:
            return tokenizer.start_ids + tokenizer.encode(f"{question}\n{prefix}")
        ids = without_reasoning(
            tokenizer, tokenizer.encode_chat([{"role": "user", "content": question}], None, False)
        )
        return ids + tokenizer.vocabulary.encode_after(ids[-1], [prefix])


def _fitted(write: Callable[[int], TaskPrompt], size: int, room: int) -> TaskPrompt | None:
    """Returns a prompt within 0.2% of `room`, or within one unit of filler; None if the least is too long.

    Tokens grow almost in proportion to the size, so interpolation takes a few steps at any length.
    """
    if (best := write(size)).tokens > room:
        return None
    least_size, least_tokens, aim = size, best.tokens, room * (1 - _SLACK / 2)
    over: tuple[int, int] | None = None  # the smallest size that was too long, and its tokens
    while best.tokens < room * (1 - _SLACK) and (over is None or over[0] > size + 1):
        other_size, other_tokens = over or (least_size, least_tokens)
        slope = (other_tokens - best.tokens) / (other_size - size) if other_size != size else 0
        step = max(int((aim - best.tokens) / slope), 1) if slope > 0 else _GROWTH
        tried = min(size + step, over[0] - 1 if over else (size + 1) * _GROWTH)
        if tried > _GROWTH * room:
            raise ConfigError("the tokenizer makes almost no tokens of this text; choose another --haystack")
        if (prompt := write(tried)).tokens <= room:
            size, best = tried, prompt
        else:
            over = tried, prompt.tokens
    return best


def scored_replies(llm: LLM, prompts: Sequence[TaskPrompt]) -> list[Row]:
    """Returns a row for each prompt, with its greedy reply and that reply's score."""
    replies: list[list[Completion]] = []
    for (limit, count), group in itertools.groupby(prompts, lambda x: (x.reply_tokens, len(x.sequences))):
        if count == 1:
            batch = [each.sequences[0] for each in group]
            replies += [[reply] for reply in llm.generate(batch, max_new_tokens=limit, stop=_STOP)]
        else:
            replies += [_forked_replies(llm, each) for each in group]
    rows = []
    for prompt, own in zip(prompts, replies, strict=True):
        text, is_cut = "\n".join(each.text for each in own), any(x.finish_reason == "length" for x in own)
        row = {"prompt_tokens": prompt.tokens, "answer": prompt.answers, "output": text}
        rows.append({**row, "score": ruler_score(text, prompt.answers), "cut": is_cut})
    return rows


def _forked_replies(llm: LLM, prompt: TaskPrompt) -> list[Completion]:
    """Computes the shared text once, also where the prefix cache is off."""
    columns = zip(*(ids[:-1] for ids in prompt.sequences), strict=False)
    shared, replies = sum(1 for _ in itertools.takewhile(lambda x: len(set(x)) == 1, columns)), []
    with llm.session().append(prompt.sequences[0][:shared]) as session:
        for ids in prompt.sequences:
            with session.fork() as fork:
                replies.append(fork.generate(ids[shared:], max_new_tokens=prompt.reply_tokens, stop=_STOP))
    return replies
