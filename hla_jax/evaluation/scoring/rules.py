"""The rule by which one question's replies are judged."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from hla_jax.evaluation.scoring import extraction
from hla_jax.evaluation.scoring.choices import Choices
from hla_jax.evaluation.scoring.formulas import canonical
from hla_jax.evaluation.scoring.matching import (
    TEXT_MATCHES,
    bare,
    matches_text,
    normalised,
    ruler_score,
    search,
)
from hla_jax.evaluation.scoring.numerals import Tolerance, as_number, format_value, quantities

MATCHES = (*TEXT_MATCHES, "number", "math", "regex", "letter", "likelihood", "ruler")
CHOICE_MATCHES = "letter", "likelihood"
AUTOMATIC, WHOLE = "auto", "none"  # the values of `extract` that are no regular expression


class Verdict(NamedTuple):
    score: float
    """1 or 0, except that RULER gives credit for a share of the answers."""
    answer: str | None
    """What the reply gives as its answer, spelt so that equal ones are equal. None if it gives none."""


@dataclasses.dataclass(frozen=True)
class Rule:
    match: str
    answers: Sequence[str]  # of a multiple choice, the letters
    needs_all: bool = False
    extract: str = WHOLE
    tolerance: Tolerance = dataclasses.field(default_factory=Tolerance)
    choices: Choices = dataclasses.field(default_factory=Choices)
    is_continuation: bool = False

    def judge(self, reply: str) -> Verdict:
        if self.is_continuation and self.extract == AUTOMATIC:
            reply = extraction.before_next_question(reply)
        marked = self._marked(reply)
        text = reply if marked is None else marked
        if not text.strip() or (marked is None and self.extract not in (AUTOMATIC, WHOLE)):
            return Verdict(0.0, None)
        if self.match == "number":
            return self._by_number(text, marked is not None)
        if self.match == "math":
            formula = extraction.final_formula(text, marked is not None)
            return Verdict(float(any(formula == canonical(answer) for answer in self.answers)), formula)
        if self.match == "letter":
            return self._by_letter(text)
        if self.match == "ruler":
            return Verdict(ruler_score(text, self.answers, self.needs_all), self._vote(text))
        found = (
            search(answer, text.strip()) if self.match == "regex" else matches_text(text, answer, self.match)
            for answer in self.answers
        )
        return Verdict(float(all(found) if self.needs_all else any(found)), self._vote(text))

    def may_be_right_as_number(self, reply: str) -> bool:
        """Whether a wrong reply differs from an answer only as 1.10 does from 1.1."""
        is_text = self.match in TEXT_MATCHES and not self.needs_all and self.extract == WHOLE
        return is_text and any(matches_text(reply, answer, self.match, False) for answer in self.answers)

    def _marked(self, reply: str) -> str | None:
        if self.extract == AUTOMATIC:
            return self._opening(reply) or extraction.marked_answer(reply)
        return None if self.extract == WHOLE else extraction.answer_by_pattern(reply, self.extract)

    def _opening(self, reply: str) -> str | None:
        """A continuation that answers at once may go on to make up, and answer, further questions."""
        if self.is_continuation and not self.needs_all and self.match in ("number", "math", "letter"):
            return extraction.opening_answer(reply, self.choices.letters if self.match == "letter" else ())
        return None

    def _by_number(self, text: str, is_marked: bool) -> Verdict:
        if self.needs_all:
            given = sorted({each.value for each in quantities(text)})
        else:
            given = [] if (number := extraction.final_number(text, is_marked)) is None else [number]
        wanted = (value for answer in self.answers if (value := as_number(answer)) is not None)
        found = [any(self.tolerance.allows(value, answer) for value in given) for answer in wanted]
        is_right = all(found) if self.needs_all else any(found)
        return Verdict(float(is_right), ", ".join(map(format_value, given)) or None)

    def _by_letter(self, text: str) -> Verdict:
        if self.needs_all:
            named = extraction.named_letters(text.strip().partition("\n\n")[0], self.choices.letters)
            return Verdict(float(named == sorted(self.answers)), ", ".join(named) or None)
        letter = extraction.final_letter(text, self.choices.letters, self.choices.texts)
        return Verdict(float(letter in self.answers), letter)

    def _vote(self, text: str) -> str:
        """Returns the reply's vote. It depends on whether the answer is a number, but not on its value."""
        if self.needs_all and self.answers[1:]:
            return bare(normalised(text))
        marked = extraction.marked_answer(text)
        if self.match != "regex" and as_number(self.answers[0]) is not None:
            number = extraction.final_number(marked or text, bool(marked) or self.match == "starts")
            if number is not None:
                return format_value(number)
        return bare(normalised(marked or text.strip().partition("\n")[0]))
