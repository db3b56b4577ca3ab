"""Gives each question of a file the rule by which it is judged."""

import logging
import string
from collections.abc import Sequence
from typing import NamedTuple

from hla_jax.errors import HlaError, PromptError, brief
from hla_jax.evaluation.questions import Question, refuse_rows
from hla_jax.evaluation.scoring.checks import check_options
from hla_jax.evaluation.scoring.choices import answers_are_texts, right_choices
from hla_jax.evaluation.scoring.extraction import solutions_answer
from hla_jax.evaluation.scoring.formulas import has_latex
from hla_jax.evaluation.scoring.matching import compiled
from hla_jax.evaluation.scoring.numerals import Tolerance, as_number
from hla_jax.evaluation.scoring.options import AnswerOptions, one_of, option
from hla_jax.evaluation.scoring.rules import AUTOMATIC, CHOICE_MATCHES, MATCHES, WHOLE, Rule
from hla_jax.evaluation.tables.columns import parse_columns

_log = logging.getLogger("hla_jax")


class Case(NamedTuple):
    question: Question
    rule: Rule
    right_choices: Sequence[int] = ()


def make_cases(questions: Sequence[Question], options: AnswerOptions, file: object) -> list[Case]:
    questions = [each._replace(needs_all=True) if options.all_of else each for each in questions]
    matches = _matches(questions, options, file)
    check_options(questions, matches, options, file)
    multiple = {
        nth: (each.choices, each.answers)
        for nth, each in enumerate(questions)
        if each.choices.texts and matches[nth] in CHOICE_MATCHES
    }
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


def _matches(questions: Sequence[Question], options: AnswerOptions, file: object) -> list[str]:
    """Returns each row's match: its own, the user's, or the one that suits it."""
    if options.match:
        return [each.match or options.match for each in questions]
    with_choices = [(each.choices, each.answers) for each in questions if each.choices.texts]
    asks_for_choices = options.answer_as or "choices" in parse_columns(options.columns)
    # Answers that stand alone are asked for without the choices, as they were in earlier releases.
    by_letter = asks_for_choices or not answers_are_texts(with_choices)
    usual = _usual_match(questions, options, file)

    def suitable(question: Question) -> str:
        if question.choices.texts and by_letter:
            return "letter"
        answers = _final_answers(question)
        is_number = all(as_number(answer) is not None for answer in answers)
        is_solved = answers != question.answers
        if is_number and (is_solved or question.tolerance or options.tolerance is not None):
            return "number"
        return "math" if is_solved else usual

    return [each.match or suitable(each) for each in questions]


def _usual_match(questions: Sequence[Question], options: AnswerOptions, file: object) -> str:
    """A final answer is compared whole if it is mathematics, since 2 is contained in many a formula."""
    if questions[0].layout == "ruler":
        return "ruler"
    plain = [each for each in questions if _final_answers(each) == each.answers and not each.match]
    answers = [answer for each in plain for answer in each.answers]
    is_latex = any(map(has_latex, answers))
    if not (options.thinking or options.extract == AUTOMATIC):
        if is_latex:
            _log.warning("Answers of %s are in LaTeX, which --match math compares more exactly.", file)
        return "contains"
    if all(as_number(answer) is not None for answer in answers):
        return "number"
    return "math" if is_latex else "contains"


def _final_answers(question: Question) -> list[str]:
    return [solutions_answer(answer) or answer for answer in question.answers]


def _rule(question: Question, match: str, right: Sequence[int], options: AnswerOptions) -> Rule:
    one_of("its match (--columns match= ignores that column)", match, MATCHES)
    answers = _final_answers(question) if match in ("number", "math") else question.answers
    needs_all = question.needs_all and len(answers) > 1
    if needs_all and match in ("starts", "exact", "math", "likelihood"):
        raise PromptError(f"it needs all of its answers, which {match} cannot find; give another --match")
    if match in CHOICE_MATCHES:
        answers = _right_letters(question, match, right)
    for answer in answers:
        if match == "regex":
            compiled(answer)
        if match == "number" and as_number(answer) is None:
            raise PromptError(
                f"its answer {brief(answer)} is not a number; give another --match, such as math"
            )
    is_final = match in ("number", "math", "letter")
    is_final_after_thinking = options.thinking and match not in ("ruler", "regex") and not needs_all
    return Rule(
        match,
        answers,
        needs_all,
        extract=options.extract or (AUTOMATIC if is_final or is_final_after_thinking else WHOLE),
        tolerance=Tolerance.read((question.tolerance or options.tolerance or 0) if match == "number" else 0),
        choices=question.choices,
        is_continuation=not (options.chat or question.messages),
    )


def _right_letters(question: Question, match: str, right: Sequence[int]) -> list[str]:
    """Checks a multiple choice, and returns its right letters. Likelihoods have none."""
    texts, letters, given = (
        question.choices.texts,
        question.choices.letters,
        brief(", ".join(question.answers)),
    )
    if not texts:
        if match == "likelihood":
            raise PromptError(f"it has no choices to compare; {option('columns')} can name their column")
        named = [answer.strip("()[]. ").upper() for answer in question.answers]
        if not set(named) <= set(letters):
            raise PromptError(f"its answer {given} is not a letter, and it has no choices")
        return named
    if len(texts) == 1:
        raise PromptError(f"""write its choices as a list like ["a", "b"] or a|b, not {brief(texts[0])}""")
    if not all(texts):
        raise PromptError(f"one of its choices is empty: {brief(list(texts))}")
    if not right:
        raise PromptError(f"its answer {given} names none of its choices; see {option('answer_as')}")
    if match == "likelihood":
        return []
    if len(texts) > len(string.ascii_uppercase):
        raise PromptError(f"it has {len(texts)} choices, too many for letters; give --match likelihood")
    return [letters[place] for place in right]
