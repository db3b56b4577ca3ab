"""Long-context tasks of RULER's kinds, generated at any length."""

import fnmatch
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from hla_jax.errors import ConfigError, brief, require_integer
from hla_jax.evaluation.journal import Journal, Output, Row, digest
from hla_jax.evaluation.needles import haystack_text, require_numbers
from hla_jax.evaluation.reports.ruler import RulerReport
from hla_jax.evaluation.results import Evaluation, finished
from hla_jax.evaluation.ruler_tasks import TASKS
from hla_jax.evaluation.ruler_tasks.prompts import LONGEST, PromptWriter
from hla_jax.evaluation.ruler_tasks.replies import scored_replies
from hla_jax.llm import LLM

LENGTHS = 4096, 8192, 16384
_BATCH, _BATCH_TOKENS = 16, 65536


class _Cell(NamedTuple):
    task: str
    length: int
    trial: int


def ruler(
    llm: LLM,
    lengths: Sequence[int] | None = None,
    tasks: str | Sequence[str] | None = None,
    trials: int = 10,
    *,
    haystack: str | os.PathLike[str] | None = None,
    seed: int = 0,
    chat: bool = False,
    output: Output = None,
    encoding: str | None = None,
) -> Evaluation:
    """Scores greedy replies to generated tasks. As in RULER, a score is the share of answers in the reply.

    The wording is not RULER's, so scores cannot be compared with its published ones.

    lengths: tokens in a prompt and its reply. By default, those of 4,096, 8,192 and 16,384 that fit.
    tasks: names, which may have `*`. By default, all.
    trials: how many prompts each task has at each length.
    haystack: a text file for the tasks that hide facts in prose. By default, generated prose.
    chat: whether each prompt is a user's message, without thinking. Otherwise it is continued.
    encoding: that of the haystack, if it is not UTF-8.
    """
    require_ruler_options(lengths, tasks, trials, seed)
    names, limit = task_names("*" if tasks is None else tasks), llm.context_limit
    if lengths is None:
        lengths = [each for each in LENGTHS if each <= limit] or [limit]
    lengths = sorted(set(map(int, lengths)))
    if lengths[-1] > limit:
        raise ConfigError(
            f"--lengths (lengths=) has {lengths[-1]}, but this model and its cache hold {limit} tokens"
        )
    text = haystack_text(haystack, seed, encoding)
    writer = PromptWriter(llm.engine.prompts.require_tokenizer("a generated task"), text, seed, chat)
    writer.require_room(names, lengths[0], "lengths")

    def compute(batch: list[_Cell]) -> list[Row]:
        rows = scored_replies(llm, [writer.prompt(*cell) for cell in batch])
        return [cell._asdict() | row for cell, row in zip(batch, rows, strict=True)]

    # A row does not depend on the others, so a folder takes further lengths, tasks and trials.
    settings = {"kind": "ruler", "seed": int(seed), "haystack": digest(text), "chat": bool(chat)}
    with Journal(output, llm, settings) as journal:
        cells = [_Cell(name, length, nth) for length in lengths for name in names for nth in range(trials)]
        batch_size = max(1, min(_BATCH, _BATCH_TOKENS // lengths[-1]))
        rows = journal.results({"{} {} {}".format(*cell): cell for cell in cells}, compute, batch_size)
        journal.settings |= {"lengths": lengths, "tasks": names, "trials": int(trials)}
        estimates = RulerReport({}, rows, journal.settings, []).estimates()
        metrics = {name: estimate.value for name, estimate in estimates.items()}
        cut = [row for row in rows if row["cut"]]
        counts = {"rows": len(rows), "cut": len(cut), "cut misses": sum(row["score"] < 1 for row in cut)}
        return finished(journal, metrics | counts, rows)


def require_ruler_options(lengths: Any = None, tasks: Any = None, trials: Any = 10, seed: Any = 0) -> None:
    """Checks all that needs no model."""
    if lengths is not None:
        require_numbers("lengths", lengths)
        for length in lengths:
            require_integer("a length", length, 1, LONGEST)
    if tasks is not None and not task_names(tasks):
        raise ConfigError(f"--tasks (tasks=) is empty; choose from {', '.join(TASKS)}")
    require_integer("trials", trials, 1, 1000)
    require_integer("seed", seed, 0)


def task_names(tasks: Any) -> list[str]:
    """Reads a list of names and wildcards, or a string with commas between them."""
    words = re.findall(r"[^\s,;]+", tasks) if isinstance(tasks, str) else tasks
    if not hasattr(words, "__len__") or not all(isinstance(word, str) for word in words):
        raise ConfigError(f"--tasks (tasks=) must be a list of names, not {brief(tasks)}")
    matches = {word: fnmatch.filter(TASKS, word.strip().lower()) for word in words}
    if unknown := [word for word, names in matches.items() if not names]:
        message = f"--tasks (tasks=) has {brief(unknown[0])}; choose from {', '.join(TASKS)}"
        if unknown[0].startswith("qa"):
            message += ". RULER's own files, such as its qa tasks, run with --file"
        raise ConfigError(message)
    return [name for name in TASKS if any(name in names for names in matches.values())]
