"""Multiple choice: which choices a file's answers mean, and how the choices are put to the model."""

import logging
import re
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hla_jax.errors import PromptError
from hla_jax.evaluation.scoring.matching import normalised
from hla_jax.evaluation.scoring.numerals import as_number

READINGS = "label", "text", "index0", "index1"
"""The ways in which an answer may name a choice."""
_CUE = "Answer:"
_JOINS = re.compile(r"[\s=(\[{/_\u2e80-\u9fff\uff00-\uffef-]")  # the ranges are Chinese and Japanese
_log = logging.getLogger("hla_jax")


class Choices(NamedTuple):
    texts: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # the file's own name for each choice, such as A or 1, if it has any

    @property
    def letters(self) -> list[str]:
        """The file's own letters, or A, B and so on. Without choices, the prompt may have any letter."""
        labels = [label.upper() for label in self.labels]
        if labels and set(labels) <= set(string.ascii_uppercase):
            return labels
        return list(string.ascii_uppercase[: len(self.texts) or None])

    def places(self, answers: Sequence[str], reading: str) -> list[int]:
        """Returns the places of the choices that the answers name, or none if one of them names no choice."""
        if reading == "label":
            found = [self._by_label(answer) for answer in answers]
        elif reading == "text":
            found = [self._by_text(answer) for answer in answers]
        else:
            found = [self._by_index(answer, first=int(reading[-1])) for answer in answers]
        return sorted({place for places in found for place in places}) if all(found) else []

    def _by_label(self, answer: str) -> list[int]:
        """Reads B, (b), or "B. Nile" if that is the choice's text."""
        marker, _, text = answer.partition(" ")
        label = marker.strip("()[].:").upper().removesuffix(".0")
        for labels in ([each.upper() for each in self.labels], self.letters):
            if label in labels:
                place = labels.index(label)
                return [place] if not text or place in self._by_text(text) else []
        return []

    def _by_text(self, answer: str) -> list[int]:
        """Choices may differ in letter case alone, so the closest spelling decides."""
        forms: tuple[Callable[[str], object], ...] = str.strip, normalised, as_number
        for form in forms:
            if (wanted := form(answer)) is None:
                continue
            if same := [place for place, text in enumerate(self.texts) if form(text) == wanted]:
                return same
        return []

    def _by_index(self, answer: str, first: int) -> list[int]:
        if not (number := re.fullmatch(r"(\d{1,6})(?:\.0+)?", answer)):
            return []
        place = int(number[1]) - first
        return [place] if 0 <= place < len(self.texts) else []


Answered = tuple[Choices, Sequence[str]]  # a row's choices and its answers


def answers_are_texts(rows: Sequence[Answered]) -> bool:
    """Whether the answers spell their choices out, and so make sense without a list of them."""
    fits = {name: sum(bool(choices.places(answers, name)) for choices, answers in rows) for name in READINGS}
    return fits["label"] < fits["text"] == max(fits.values())


def right_choices(rows: Sequence[Answered], answer_as: str | None, file: object) -> list[list[int]]:
    """Returns the places of each row's right choices, or none if an answer names no choice.

    The answers are read in the way that fits the most rows, since 2 may be a text or an index.
    """
    if answer_as:
        return [choices.places(answers, answer_as) for choices, answers in rows]
    readings = {name: [choices.places(answers, name) for choices, answers in rows] for name in READINGS}
    fits = {name: sum(map(bool, places)) for name, places in readings.items()}
    best = max(READINGS, key=fits.__getitem__)
    rivals = [name for name in READINGS if fits[name] == len(rows) and readings[name] != readings[best]]
    has_own_labels = best == "label" and any(choices.labels for choices, _ in rows)
    if (best, rivals) == ("index0", ["index1"]):
        _log.warning("The answers of %s are read as indexes from 0; --answer-as index1 counts from 1.", file)
    elif rivals and not has_own_labels:
        ways = " or ".join([best, *rivals])
        raise PromptError(
            f"the answers of {file} name other choices as {ways}; give --answer-as (answer_as=)"
        )
    if best.startswith("index"):
        return readings[best]
    either = zip(readings[best], readings["label"], readings["text"], strict=True)
    return [usual or label or text for usual, label, text in either]


def with_lettered_choices(text: str, choices: Choices, needs_all: bool, in_chat: bool) -> str:
    """Lists the choices after the question, unless it lists them already."""
    pairs = list(zip(choices.letters, choices.texts, strict=False))
    if all(_is_listed(text, letter, choice) for letter, choice in pairs):
        return text
    which = "the letters of all the right choices" if needs_all else "the letter of the right choice"
    lines = [text.rstrip().removesuffix(_CUE).rstrip(), *(f"{letter}. {choice}" for letter, choice in pairs)]
    return "\n".join([*lines, f"Answer with {which}." if in_chat else _CUE])


def _is_listed(text: str, letter: str, choice: str) -> bool:
    """Finds "A. cat", "(a) cat", "A - cat" and the like."""
    marker = rf"\b(?i:{letter}) ?[^\w\s]{{1,3}}\s*"
    return any(text.startswith(choice, found.end()) for found in re.finditer(marker, text))


def continuations(context: str, choices: Sequence[str]) -> tuple[str, list[str]]:
    """Returns a context without its last white space, and each choice as it goes on from there.

    A space comes between them, except after white space, a sign such as = or (, or a script without spaces.
    """
    stem, last = context.rstrip(), context[-1:]
    is_joined = not last or bool(_JOINS.match(last))
    gaps = (context[len(stem) :] if is_joined or choice[:1].isspace() else " " for choice in choices)
    return stem, [gap + choice for gap, choice in zip(gaps, choices, strict=True)]
