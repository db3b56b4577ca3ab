"""Multiple choice: which choices a file's answers mean, and how the choices are put to the model."""

import logging
import re
import string
from collections.abc import Callable, Sequence

from hla_jax.errors import PromptError
from hla_jax.evaluation.questions import Question
from hla_jax.evaluation.scoring.matching import normalised
from hla_jax.evaluation.scoring.numerals import as_number

_CUE = "Answer:"
_log = logging.getLogger("hla_jax")


def letters_of(question: Question) -> Sequence[str]:
    """Returns the file's own letters, or A, B and so on. Without choices, the prompt may have any letter."""
    labels = [label.upper() for label in question.labels]
    if labels and all(len(label) == 1 and label in string.ascii_uppercase for label in labels):
        return labels
    return list(string.ascii_uppercase[: len(question.choices) or None])


def _by_label(question: Question, answer: str) -> list[int]:
    label = answer.strip("()[]. ").upper().removesuffix(".0")
    for labels in ([each.upper() for each in question.labels], letters_of(question)):
        if label in labels:
            return [labels.index(label)]
    return []


def _by_text(question: Question, answer: str) -> list[int]:
    """Choices may differ in letter case alone, so the closest spelling decides."""
    forms: tuple[Callable[[str], object], ...] = str.strip, normalised, as_number
    for form in forms:
        wanted = form(answer)
        if wanted is not None and (same := [i for i, x in enumerate(question.choices) if form(x) == wanted]):
            return same
    return []


def _by_index(first: int) -> Callable[[Question, str], list[int]]:
    def read(question: Question, answer: str) -> list[int]:
        index = int(found[1]) - first if (found := re.fullmatch(r"(\d{1,6})(?:\.0+)?", answer)) else -1
        return [index] if 0 <= index < len(question.choices) else []

    return read


READINGS = {"label": _by_label, "text": _by_text, "index0": _by_index(0), "index1": _by_index(1)}


def right_choices(questions: Sequence[Question], answer_as: str | None, file: object) -> list[list[int]]:
    """Returns the places of each question's right choices, or none if an answer names no choice.

    The answers are read in the way that fits the most rows, since 2 may be a text or an index.
    """
    readings = {
        name: [_places(each, READINGS[name]) for each in questions]
        for name in ([answer_as] if answer_as else READINGS)
    }
    fits = {name: sum(map(bool, places)) for name, places in readings.items()}
    best, *rivals = (name for name in fits if fits[name] == max(fits.values()))
    if any(question.labels for question in questions) and best == "label":
        rivals = []
    rivals = [name for name in rivals if readings[name] != readings[best]]
    if rivals and fits[best] == len(questions):
        if (best, *rivals) != ("index0", "index1"):
            ways = " or ".join([best, *rivals])
            raise PromptError(
                f"the answers of {file} name other choices as {ways}; give --answer-as (answer_as=)"
            )
        _log.warning("The answers of %s are read as indexes from 0; --answer-as index1 counts from 1.", file)
    if answer_as or best.startswith("index"):
        return readings[best]
    either = zip(readings[best], readings["label"], readings["text"], strict=True)
    return [usual or label or text for usual, label, text in either]


def _places(question: Question, read: Callable[[Question, str], list[int]]) -> list[int]:
    found = [read(question, answer) for answer in question.answers]
    return sorted({place for places in found for place in places}) if all(found) else []


def with_lettered_choices(text: str, question: Question, in_chat: bool) -> str:
    """Lists the choices after the question, unless it lists them already."""
    pairs = list(zip(letters_of(question), question.choices, strict=False))
    if all(any(f"{letter}{mark} {choice}" in text for mark in ".):") for letter, choice in pairs):
        return text
    which = "the letters of all the right choices" if question.needs_all else "the letter of the right choice"
    lines = [text.rstrip().removesuffix(_CUE).rstrip(), *(f"{letter}. {choice}" for letter, choice in pairs)]
    return "\n".join([*lines, f"Answer with {which}." if in_chat else _CUE])


def continuations(context: str, choices: Sequence[str]) -> tuple[str, list[str]]:
    """Returns a context without its last white space, and each choice as it goes on from there.

    A space comes between them, except after white space, a sign such as = or (, or a script without spaces.
    """
    stem, last = context.rstrip(), context[-1:]
    is_joined = not last or last.isspace() or last in "=([{/_-" or last >= "\u2e80"
    gaps = (context[len(stem) :] if is_joined or choice[:1].isspace() else " " for choice in choices)
    return stem, [gap + choice for gap, choice in zip(gaps, choices, strict=True)]
