"""The kinds of `hla eval`: the options of each, and what can be checked before the weights load."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from hla_jax import evaluation
from hla_jax.cli.options import parse_numbers, parse_thinking
from hla_jax.evaluation.ruler import require_ruler_options
from hla_jax.evaluation.scoring.run import AnswersRun
from hla_jax.evaluation.tasks import require_harness_options, resolve_tasks
from hla_jax.evaluation.texts import read_prose
from hla_jax.prompts.inputs import PromptReader

Options = dict[str, Any]


class Job(NamedTuple):
    run: Callable[..., evaluation.Evaluation]
    """Takes the model and `output`."""
    check: Callable[[PromptReader], object] = id


class Kind(NamedTuple):
    prepare: Callable[[Any, Options], Job]
    """Takes the value of the kind's own flag, and the options that have a value."""
    row_options: tuple[str, ...]
    """Options that decide which rows are run, and so are the same on both sides of a comparison."""
    run_options: tuple[str, ...] = ()
    """Options that `--against` may change."""

    @property
    def options(self) -> tuple[str, ...]:
        return self.row_options + self.run_options

    def job(self, flag: Any, given: Options) -> Job:
        values = {name: given[name] for name in self.options if given[name] is not None}
        parsed = {name: parse(values[name]) for name, parse in _PARSERS.items() if name in values}
        if values.get("haystack"):
            read_prose(values["haystack"], values.get("encoding"))
        return self.prepare(flag, values | parsed)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "lengths": lambda text: parse_numbers("--lengths", text, int) if text else None,
    "depths": lambda text: parse_numbers("--depths", text, float),
    "pass_k": lambda text: parse_numbers("--pass-k", text, int),
    "thinking": parse_thinking,
    "stop": lambda texts: list(texts) or None,
}


def _file(path: str, options: Options) -> Job:
    run = AnswersRun(path, **options)
    return Job(run.run, run.check)


def _perplexity(path: str, options: Options) -> Job:
    read_prose(path, options.get("encoding"))
    return Job(functools.partial(evaluation.perplexity, path=path, **options))


def _needle(_: bool, options: Options) -> Job:
    return Job(functools.partial(evaluation.needle, **options))


def _ruler(_: bool, options: Options) -> Job:
    require_ruler_options(**{x: options[x] for x in ("lengths", "tasks", "trials", "seed") if x in options})
    return Job(functools.partial(evaluation.ruler, **options))


def _harness(tasks: str, options: Options) -> Job:
    require_harness_options(**{name: value for name, value in options.items() if name != "include_path"})
    resolve_tasks(tasks, options.get("include_path"))
    return Job(functools.partial(evaluation.harness, tasks=tasks, **options))


_REPLIES = "chat", "thinking", "max_new_tokens", "stop", "n", "temperature", "top_p", "top_k", "seed"
_SCORING = "match", "extract", "tolerance", "all_of", "pass_k"
_HAYSTACK = "lengths", "trials", "haystack", "encoding", "seed"
KINDS = {
    "file": Kind(_file, ("columns", "encoding", "sheet", "answer_as", "by"), _REPLIES + _SCORING),
    "perplexity": Kind(_perplexity, ("window", "encoding")),
    "needle": Kind(_needle, (*_HAYSTACK, "depths")),
    "ruler": Kind(_ruler, (*_HAYSTACK, "tasks"), ("chat",)),
    "tasks": Kind(_harness, ("limit", "include_path"), ("shots", "chat", "thinking", "seed")),
}
