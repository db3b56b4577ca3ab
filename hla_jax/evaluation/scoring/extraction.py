"""Takes the final answer out of a reply: as text, as a number, or as the letters of a multiple choice."""

import re
from collections.abc import Sequence
from fractions import Fraction

from hla_jax.evaluation.scoring.matching import bare, matches_text, normalised, search
from hla_jax.evaluation.scoring.numerals import as_number, quantities

_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_TAGGED = re.compile(
    r"<answer>((?:(?!<answer>).)*?)</answer>|<\|begin_of_box\|>(.*?)<\|end_of_box\|>", re.DOTALL
)
_ANNOUNCEMENT = re.compile(
    r"""(?: \banswers?\*{0,2}\ (?:is|are)\b(?!\ not\b) | \banswers?\**\ ?: | 答案\ ?[是为:\uff1a]
          | ^\#+\ (?:final\ )?answer\b | \#\#\#\#(?=\ ?[-$]?[\d.,/]+\ *$|[^\n]*+\s*\Z) )
        [\s:\uff1a*]*+ (?:(?:\$\$|\\\[)\s*+)?""",
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)
_STYLED = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_CAPITAL = re.compile(r"(?<![A-Za-z0-9'\u2019-])(?<![A-Z]\.)[A-Z](?![A-Za-z0-9'\u2019-]|\.[A-Za-z])")
_WORD = re.compile(r"A (?!(?:is|and|or|because|since|as)\b)[a-z]|I [a-z]")  # the article and the pronoun
_LEADING = re.compile(
    r"(?i:option |choice )?[(\[]?([A-Za-z])(?:[)\]:]|\.(?![A-Za-z])|\** *(?:\n|$)|(?=\**(?:,| [-(])))"
)
_ALTERNATIVE = re.compile(r"\W{0,3}(?:or|and|,) \(?[A-Z]\b(?! [a-z])")


def marked_answer(reply: str) -> str | None:
    """Returns what the reply marks as its answer: the last box, or else the last "answer is" or the like."""
    if boxes := list(_BOX.finditer(reply)):
        answer = _up_to_closing_brace(reply[boxes[-1].end() :])
        if answer is not None:
            return _STYLED.sub(r"\1", answer).strip()
    if tagged := _TAGGED.findall(reply):
        return "".join(tagged[-1]).strip()
    for found in reversed(list(_ANNOUNCEMENT.finditer(reply))):
        if line := reply[found.end() :].partition("\n")[0].strip():
            return re.sub(r"^(?:\$|\\\()(.+)(?:\$|\\\))\.?$", r"\1", _STYLED.sub(r"\1", line)).strip()
    return None


def answer_by_pattern(reply: str, pattern: str) -> str | None:
    """Returns the last match's first group that took part, or all of that match."""
    if not (found := search(pattern, reply)):
        return None
    return next((group for group in found[-1].groups() if group is not None), found[-1][0])


def final_number(text: str, is_marked: bool) -> Fraction | None:
    """Returns a marked answer's first number; or a reply's first line if that is one, or its last number."""
    if is_marked:
        sentence = re.split(r"\. |, | \(| because ", text, maxsplit=1)[0]
        found = quantities(sentence.rpartition("=")[2]) or quantities(text)
        return found[0].value if found else None
    if (first_line := as_number(text.strip().partition("\n")[0])) is not None:
        return first_line
    found = quantities(text)
    return found[-1].value if found else None


def opening_answer(reply: str, letters: Sequence[str]) -> str | None:
    """Returns a reply's first line, if that is a number or, given `letters`, begins with one of them."""
    line = reply.strip().partition("\n")[0]
    if not letters:
        return None if as_number(line) is None else line
    return line if (leading := _LEADING.match(line)) and leading[1].upper() in letters else None


def named_letters(text: str, letters: Sequence[str]) -> list[str]:
    """Returns the capital letters that stand alone, in the alphabet's order."""
    found = {each[0] for each in _CAPITAL.finditer(text) if not _WORD.match(text, each.start())}
    return sorted(found.intersection(letters))


def final_letter(text: str, letters: Sequence[str], choices: Sequence[str]) -> str | None:
    """Returns the choice that a text begins with, or the only one that it names, by letter or in words."""
    text = text.lstrip(" \n\"'*$")
    leading = _LEADING.match(text)
    if leading and leading[1].upper() in letters and not _ALTERNATIVE.match(text, leading.end()):
        return leading[1].upper()
    texts = dict(zip(letters, choices, strict=False))
    same = [letter for letter, choice in texts.items() if bare(normalised(choice)) == bare(normalised(text))]
    named = same or named_letters(re.split(r" because | since ", text, maxsplit=1)[0], letters)
    named = named or [
        k for k, choice in texts.items() if choice.strip() and matches_text(text, choice, "contains")
    ]
    return named[0] if len(named) == 1 else None


def _up_to_closing_brace(text: str) -> str | None:
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return text[: brace.start()]
    return None
