"""Gives each question of a file its rule, and checks that rows and options fit each other."""

import logging
import string
from collections.abc import Sequence
from typing import NamedTuple

from hla_jax.errors import ConfigError, HlaError, PromptError, brief
from hla_jax.evaluation.questions import Question, refuse_rows
from hla_jax.evaluation.scoring.choices import letters_of, right_choices
from hla_jax.evaluation.scoring.matching import compiled
from hla_jax.evaluation.scoring.numerals import Tolerance, as_number
from hla_jax.evaluation.scoring.options import AnswerOptions, one_of, option
from hla_jax.evaluation.scoring.rules import AUTOMATIC, MATCHES, WHOLE, Rule

MAX_GROUPS, MAX_REPLIES = 1000, 10_000_000
_BY_CHOICE = "letter", "likelihood"
_log = logging.getLogger("hla_jax")


class Case(NamedTuple):
    question: Question
    rule: Rule
    right_choices: Sequence[int] = ()


def make_cases(questions: Sequence[Question], options: AnswerOptions, file: object) -> list[Case]:
    questions = [each._replace(needs_all=True) if options.all_of else each for each in questions]
    matches = [_match(each, options) for each in questions]
    _check_options(questions, matches, options, file)
    multiple = {n: each for n, each in enumerate(questions) if each.choices and matches[n] in _BY_CHOICE}
    places = dict(zip(multiple, right_choices([*multiple.values()], options.answer_as, file), strict=True))
    cases, problems = [], []
    for nth, (question, match) in enumerate(zip(questions, matches, strict=True)):
        try:
            right = places.get(nth, [])
            cases.append(Case(question, _rule(question, match, right, options), right))
        except HlaError as error:
            problems.append((question.line, str(error)))
    refuse_rows(file, problems, questions[0].unit)
    return cases


def group_of(question: Question, column: str) -> str:
    is_answer = column == "answer" and column not in question.columns
    return ", ".join(question.answers) if is_answer else question.columns.get(column, "").strip()


def _match(question: Question, options: AnswerOptions) -> str:
    if given := question.match or options.match:
        return given
    if question.choices:
        return "letter"
    if question.tolerance or (options.tolerance is not None and as_number(question.answers[0]) is not None):
        return "number"
    return "ruler" if question.layout == "ruler" else "contains"


def _rule(question: Question, match: str, right: Sequence[int], options: AnswerOptions) -> Rule:
    one_of("its match", match, MATCHES)
    answers, letters = question.answers, letters_of(question)
    needs_all = question.needs_all and len(answers) > 1
    if needs_all and match in ("starts", "exact", "likelihood"):
        raise PromptError(f"it needs all of its answers, which {match} cannot find; give another --match")
    if match in _BY_CHOICE:
        answers = _right_letters(question, match, right)
    for answer in answers:
        if match == "regex":
            compiled(answer)
        if match == "number" and as_number(answer) is None:
            raise PromptError(f"its answer {brief(answer)} is not a number; give another --match")
    is_final = match in ("number", "letter") or (options.thinking and match != "ruler" and not needs_all)
    extract = options.extract or (AUTOMATIC if is_final else WHOLE)
    tolerance = (
        Tolerance.read(question.tolerance or options.tolerance or 0) if match == "number" else Tolerance()
    )
    is_continuation = not (options.chat or question.messages)
    return Rule(match, answers, needs_all, extract, tolerance, letters, question.choices, is_continuation)


def _right_letters(question: Question, match: str, right: Sequence[int]) -> list[str]:
    letters, given = letters_of(question), brief(", ".join(question.answers))
    if not question.choices:
        if match == "likelihood":
            raise PromptError(f"it has no choices to compare; {option('columns')} can name their column")
        named = [answer.strip("()[]. ").upper() for answer in question.answers]
        if not set(named) <= set(letters):
            raise PromptError(f"its answer {given} is not a letter, and it has no choices")
        return named
    if not right:
        raise PromptError(f"its answer {given} names none of its choices; see {option('answer_as')}")
    if match == "likelihood":
        if not all(choice.strip() for choice in question.choices):
            raise PromptError("one of its choices is empty")
        return []
    if len(question.choices) > len(string.ascii_uppercase):
        raise PromptError(
            f"it has {len(question.choices)} choices, too many for letters; give --match likelihood"
        )
    return [letters[place] for place in right]


def _check_options(
    questions: Sequence[Question], matches: Sequence[str], options: AnswerOptions, file: object
) -> None:
    """Refuses what would give other results than were asked for, and warns of what has no effect."""
    pairs = list(zip(questions, matches, strict=True))
    if len(questions) * options.n > MAX_REPLIES:
        raise ConfigError(f"{len(questions):,} rows times {option('n')} is more than {MAX_REPLIES:,} replies")
    if options.thinking and not (options.chat or all(each.messages for each in questions)):
        raise ConfigError(f"{option('thinking')} needs {option('chat')}")
    if options.tolerance is not None and "number" not in matches:
        raise ConfigError(f"{option('tolerance')} needs answers that are numbers, and --match number")
    for name in ("temperature", "thinking"):
        if getattr(options, name) and "likelihood" in matches:
            raise ConfigError(f"{option(name)} does not apply to likelihoods; give --match letter")
    unused = ["max_new_tokens", "stop", "extract"] * (set(matches) == {"likelihood"})
    unused += ["all_of"] * all(len(each.answers) == 1 for each in questions)
    unused += ["answer_as"] * (not any(each.choices and match in _BY_CHOICE for each, match in pairs))
    unused += ["match"] * all(each.match for each in questions)
    for name in unused:
        if getattr(options, name):
            _log.warning("%s has no effect on the rows of %s.", option(name), file)
    if any(each.choices and match not in _BY_CHOICE for each, match in pairs):
        _log.warning("The choices of %s are used only with --match letter or likelihood.", file)
    if any(each.tolerance and match != "number" for each, match in pairs):
        _log.warning("The tolerances of %s are used only with --match number.", file)
    known = {name for each in questions for name in each.columns} | {"answer"}
    for column in options.groups:
        if column not in known:
            raise ConfigError(f"{option('by')} names {brief(column)}, but {file} has {brief(sorted(known))}")
        if (count := len({group_of(each, column) for each in questions})) > MAX_GROUPS:
            raise ConfigError(f"{option('by')} takes up to {MAX_GROUPS:,} groups, and {column} has {count:,}")
