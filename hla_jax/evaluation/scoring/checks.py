"""Checks that the options fit a file's rows."""

import logging
from collections.abc import Sequence

from hla_jax.errors import ConfigError, brief
from hla_jax.evaluation.questions import Question
from hla_jax.evaluation.scoring.extraction import solutions_answer
from hla_jax.evaluation.scoring.matching import TEXT_MATCHES
from hla_jax.evaluation.scoring.options import AnswerOptions, option
from hla_jax.evaluation.scoring.rules import CHOICE_MATCHES

MAX_GROUPS, MAX_REPLIES = 1000, 10_000_000
_log = logging.getLogger("hla_jax")


def check_options(
    questions: Sequence[Question], matches: Sequence[str], options: AnswerOptions, file: object
) -> None:
    """Refuses what would give other results than were asked for, and warns of what has no effect."""
    if len(questions) * options.n > MAX_REPLIES:
        raise ConfigError(f"{len(questions):,} rows times {option('n')} is more than {MAX_REPLIES:,} replies")
    if options.thinking and not (options.chat or all(each.messages for each in questions)):
        raise ConfigError(f"{option('thinking')} needs {option('chat')}")
    if options.tolerance is not None and "number" not in matches:
        raise ConfigError(f"{option('tolerance')} needs answers that are numbers, and --match number")
    for name in ("temperature", "thinking"):
        if getattr(options, name) and "likelihood" in matches:
            raise ConfigError(f"{option(name)} does not apply to likelihoods; give --match letter")
    _check_groups(questions, options.groups, file)
    _warn_of_no_effect(list(zip(questions, matches, strict=True)), options, file)


def _check_groups(questions: Sequence[Question], columns: Sequence[str], file: object) -> None:
    known = {name for each in questions for name in each.columns} | {"answer"}
    for column in columns:
        if column not in known:
            raise ConfigError(f"{option('by')} names {brief(column)}, but {file} has {brief(sorted(known))}")
        if (count := len({each.group(column) for each in questions})) > MAX_GROUPS:
            raise ConfigError(f"{option('by')} takes up to {MAX_GROUPS:,} groups, and {column} has {count:,}")


def _warn_of_no_effect(rows: Sequence[tuple[Question, str]], options: AnswerOptions, file: object) -> None:
    generates = any(match != "likelihood" for _, match in rows)
    has_effect = {
        "max_new_tokens": generates,
        "stop": generates,
        "extract": generates,
        "all_of": any(len(each.answers) > 1 for each, _ in rows),
        "answer_as": any(each.choices.texts and match in CHOICE_MATCHES for each, match in rows),
        "match": not all(each.match for each, _ in rows),
    }
    for name, is_used in has_effect.items():
        if getattr(options, name) and not is_used:
            _log.warning("%s has no effect on the rows of %s.", option(name), file)
    if any(each.choices.texts and match not in CHOICE_MATCHES for each, match in rows):
        _log.warning("The choices of %s are used only with --match letter or likelihood.", file)
    if any(each.tolerance and match != "number" for each, match in rows):
        _log.warning("The tolerances of %s are used only with --match number.", file)
    if any(match in TEXT_MATCHES and solutions_answer(each.answers[0]) for each, match in rows):
        _log.warning("The results of the solutions in %s are used only with --match number or math.", file)
