"""Takes the final answer out of a reply: as text, a number, a formula, or the letters of choices."""

import re
from collections.abc import Sequence
from fractions import Fraction

from hla_jax.evaluation.scoring.formulas import canonical, delimited_formulas, without_styles
from hla_jax.evaluation.scoring.matching import bare, matches_text, normalised, search
from hla_jax.evaluation.scoring.numerals import as_number, format_value, is_expression, quantities

_BOX = re.compile(r"\\(?:boxed|fbox)(?: ?\{| (\w)\b)")  # one character needs no braces
_TAGGED = re.compile(
    r"<answer>((?:(?!<answer>).)*?)</answer>|<\|begin_of_box\|>(.*?)<\|end_of_box\|>", re.DOTALL
)
_ANNOUNCEMENT = re.compile(
    r"""(?: \banswers?\*{0,2}\ (?:is|are)\b(?!\ not\b) | \banswers?\**\ ?: | 答案\ ?[是为:\uff1a]
          | \b(?:correct|right|best)\ (?:option|choice)\ is\b(?!\ not\b)
          | ^\#+\ (?:final\ )?answer\b | \#\#\#\#(?=\ ?[-$]?[\d.,/]+\ *$|[^\n]*+\s*\Z) )
        (?:\ as\ follows|\ the\ following)? [\s:\uff1a*]*+ (?:(?:\$\$|\\\[)\s*+)?""",
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)
_FINAL_LINE = re.compile(r"#### *(\S+)\Z")
_NEXT_QUESTION = re.compile(r"\n(?:Question|Q|Problem)(?: \d+)?:")
_SENTENCE_END = re.compile(r"\. |, (?![-\d])| \(| because ")
_EXPLANATION = re.compile(r"\. |,? \(?(?:because|since|as|which)\b")  # a comma alone may be in a formula
_CAPITAL = re.compile(r"(?<![A-Za-z0-9'\u2019\u00b0-])(?<![A-Z]\.)[A-Z](?![A-Za-z0-9'\u2019-]|\.[A-Za-z])")
_WORD = re.compile(
    r"A (?!(?:is|and|or|because|since|as|which)\b)[a-z]|I [a-z]"
)  # the article and the pronoun
_LEADING = re.compile(
    r"(?i:option |choice )?[(\[]?([A-Za-z])(?:[)\]:]|\.(?![A-Za-z])|\** *(?:\n|$)|(?=\**(?:,| [-(])))"
)
_ALTERNATIVE = re.compile(r"\W{0,3}(?:or|and|,) \(?[A-Z]\b(?! [a-z])")
_LIST_OF_CHOICES = re.compile(r"\(?A[.):][^\n]+\n\s*[(*]*B[.):]")


def solutions_answer(solution: str) -> str | None:
    """Returns the result of a worked solution: GSM8K's number after ####, or what MATH puts in a box."""
    if (found := _FINAL_LINE.search(solution)) and as_number(found[1]) is not None:
        return found[1]
    return _last_box(solution) or None


def before_next_question(continuation: str) -> str:
    """Leaves out the further questions that a model makes up, and answers."""
    return _NEXT_QUESTION.split(continuation, maxsplit=1)[0]


def marked_answer(reply: str) -> str | None:
    """Returns what the reply marks as its answer: the last box, or else the last "answer is" or the like."""
    if (boxed := _last_box(reply)) is not None:
        return boxed
    if tagged := _TAGGED.findall(reply):
        return "".join(tagged[-1]).strip()
    for found in reversed(list(_ANNOUNCEMENT.finditer(reply))):
        if line := reply[found.end() :].partition("\n")[0].strip():
            return re.sub(r"^(?:\$+|\\\()([^$]+)(?:\$+|\\\))\.?$", r"\1", without_styles(line)).strip()
    return None


def answer_by_pattern(reply: str, pattern: str) -> str | None:
    """Returns the last match's first group that took part, or all of that match."""
    if not (found := search(pattern, reply)):
        return None
    return next((group for group in found[-1].groups() if group is not None), found[-1][0])


def final_number(text: str, is_marked: bool) -> Fraction | None:
    """Returns a marked answer's first number; or a reply's first line if that is one, or its last number."""
    if is_marked:
        result = _SENTENCE_END.split(text, maxsplit=1)[0].rpartition("=")[2]
        found = [] if is_expression(result) else quantities(result) or quantities(text)
        return found[0].value if found else None
    if (first_line := as_number(text.strip().partition("\n")[0])) is not None:
        return first_line
    found = quantities(text)
    return found[-1].value if found else None


def final_formula(text: str, is_marked: bool) -> str | None:
    """Returns a marked answer's first formula, or a reply's last formula or number, spelt in one way."""
    if is_marked:
        text = _EXPLANATION.split(text, maxsplit=1)[0]
    if formulas := delimited_formulas(text):
        return canonical(formulas[0] if is_marked else formulas[-1].rpartition("=")[2])
    if is_marked or "\\" in text or len(text.split()) == 1:
        return canonical(text.strip(" *"))
    return None if (number := final_number(text, is_marked)) is None else format_value(number)


def opening_answer(reply: str, letters: Sequence[str]) -> str | None:
    """Returns a reply's first line, if that is a number or, given `letters`, begins with one of them."""
    line = reply.strip().partition("\n")[0]
    if not letters:
        return None if as_number(line) is None else line
    return line if (leading := _LEADING.match(line)) and leading[1].upper() in letters else None


def named_letters(text: str, letters: Sequence[str]) -> list[str]:
    """Returns the capital letters that stand alone, in the alphabet's order."""
    if set(word := bare(text)) <= set(letters):  # as in AC
        return sorted(set(word))
    found = {each[0] for each in _CAPITAL.finditer(text) if not _WORD.match(text, each.start())}
    return sorted(found.intersection(letters))


def final_letter(text: str, letters: Sequence[str], choices: Sequence[str]) -> str | None:
    """Returns the choice that a text begins with, or the only one that it names, by letter or in words."""
    text = text.lstrip(" \n\"'*$")
    texts = dict(zip(letters, choices, strict=False))
    whole = bare(normalised(text))
    same = [letter for letter, choice in texts.items() if bare(normalised(choice)) == whole]
    if len(same) == 1 and whole.upper() not in letters:  # "E. coli" is a choice, whatever its first letter
        return same[0]
    leading = None if _LIST_OF_CHOICES.match(text) else _LEADING.match(text)
    if leading and leading[1].upper() in letters and not _ALTERNATIVE.match(text, leading.end()):
        return leading[1].upper()
    claim = re.split(r" because | since ", text, maxsplit=1)[0]
    for choice in choices:
        if len(choice) > 1 and _CAPITAL.search(choice):  # the C of "vitamin C" is no choice's letter
            claim = claim.replace(choice, choice.lower())
    named = named_letters(claim, letters) or _named_in_words(text, texts)
    return named[0] if len(named) == 1 else None


def _named_in_words(text: str, choices: dict[str, str]) -> list[str]:
    """Returns the letters of the choices that a text quotes. "Not true" does not also name "true"."""
    quoted = {letter: choice for letter, choice in choices.items() if matches_text(text, choice, "contains")}
    return [
        letter
        for letter, choice in quoted.items()
        if not any(
            len(other) > len(choice) and matches_text(other, choice, "contains") for other in quoted.values()
        )
    ]


def _last_box(text: str) -> str | None:
    if not (boxes := list(_BOX.finditer(text))):
        return None
    if character := boxes[-1][1]:
        return character
    inside, depth = text[boxes[-1].end() :], 1
    for brace in re.finditer(r"(?<!\\)[{}]", inside):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return without_styles(inside[: brace.start()]).strip()
    return None
