"""Compares a reply's text with an answer: as words, as RULER does, or by a regular expression."""

import re
import string
import unicodedata
from collections.abc import Sequence

import regex

from hla_jax.errors import ConfigError, brief
from hla_jax.evaluation.scoring.numerals import Numeral, numerals

TEXT_MATCHES = "contains", "starts", "exact"
PATTERN_SECONDS, _MAX_REPEAT = 2, 100_000
_SPACED = "0-9a-z\u00c0-\u052f"
_OPENING = " \"'*"
_VERSION = re.compile(r"[1-9]\d?\.[12]0")  # such as Python 3.10
# A number that is part of a word, a time, a date, a fraction or a list does not stand for its value.
_JOINED_BEFORE, _JOINED_AFTER = re.compile(r"\d[-.,/:]$"), re.compile(rf"[{_SPACED}]|[-.,/:]\d")


def normalised(text: str) -> str:
    """Removes differences of letter case, spacing and Unicode's composition."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().replace("\N{MINUS SIGN}", "-").split())


def bare(text: str) -> str:
    return text.lstrip(_OPENING).rstrip(string.whitespace + ".!\"'*")


def matches_text(reply: str, answer: str, match: str, versions_differ: bool = True) -> bool:
    """Whether the reply contains, starts with or is the answer. A number may be spelt in another way.

    versions_differ: whether 1.10 and 1.20 are kept apart from 1.1 and 1.2.
    """
    reply, answer = normalised(reply), normalised(answer)
    if match == "exact":
        reply, answer = bare(reply), bare(answer) or answer
        is_same = reply == answer
    elif match == "starts":
        is_same = bool(re.match(_whole_words(answer), reply := reply.lstrip(_OPENING)))
    else:
        is_same = answer in reply and bool(re.search(_whole_words(answer), reply))
    return is_same or _has_same_number(reply, answer, match, versions_differ)


def ruler_score(reply: str, references: Sequence[str], needs_all: bool = True) -> float:
    """Returns the share of references that are substrings, in any letter case; or whether any of them is."""
    text = re.sub(r"[\x00-\x1f]", "\n", reply).strip().lower()
    found = [reference.lower() in text for reference in references]
    return sum(found) / len(found) if needs_all else float(any(found))


def compiled(pattern: str) -> regex.Pattern:
    """Compiles a user's regular expression."""
    try:
        if _repeats(pattern) > _MAX_REPEAT:
            raise ValueError(f"it spells out more than {_MAX_REPEAT:,} repeats")
        return regex.compile(pattern)
    except (regex.error, ValueError, KeyError, RecursionError) as cause:
        raise ConfigError(f"{brief(pattern)} is not a valid regular expression: {cause}") from None


def search(pattern: str, text: str) -> list[regex.Match]:
    """Returns every match of a user's regular expression, within a limit of time."""
    try:
        return list(compiled(pattern).finditer(text, timeout=PATTERN_SECONDS))
    except TimeoutError:
        raise ConfigError(
            f"{brief(pattern)} took more than {PATTERN_SECONDS} s on a reply; avoid nested repeats"
        ) from None


def _repeats(pattern: str) -> int:
    """Bounds the copies that compiling makes, which no timeout covers. Only counts of groups multiply."""
    largest, nested = 1, 1
    for group, count in re.findall(r"(\))?\{(\d+)", pattern):
        if group:
            nested *= max(int(count), 1)
        else:
            largest = max(largest, int(count))
    return largest * nested


def _whole_words(answer: str) -> str:
    """Matches whole words and numbers (4 is not in 48, 4.5 or -4), except in scripts without spaces."""
    before = rf"(?<![{_SPACED}])" if re.match(f"[{_SPACED}]", answer[0]) else ""
    after = rf"(?![{_SPACED}])" if re.match(f"[{_SPACED}]", answer[-1]) else ""
    if answer[0].isdigit():
        before += r"(?<!\d[.,/])(?<!(?<!\w)[-.])"
    if answer[-1].isdigit():
        after += r"(?![.,/]\d)"
    return before + re.escape(answer) + after


def _has_same_number(reply: str, answer: str, match: str, versions_differ: bool) -> bool:
    """An answer with a leading zero, such as 052, is a code, and must be given as it is."""
    wanted = next(iter(numerals(answer)), None)
    if not wanted or wanted.start or re.match(r"0\d", wanted.digits):
        return False
    if (unit := answer[wanted.stop :].strip()) not in ("", "%"):
        return False
    for each in numerals(reply):
        if each.value != wanted.value or (versions_differ and _may_be_versions(each, wanted) and not unit):
            continue
        before, after = reply[: each.start], reply[each.stop :]
        if _JOINED_BEFORE.search(before[-2:]) or _JOINED_AFTER.match(after):
            continue
        is_placed = {"contains": True, "starts": not before, "exact": not before and after.strip() == unit}
        if is_placed[match] and after.lstrip().startswith(unit):
            return True
    return False


def _may_be_versions(first: Numeral, second: Numeral) -> bool:
    shorter, longer = sorted((first.digits, second.digits), key=len)
    return (
        bool(_VERSION.fullmatch(longer))
        and shorter == longer[:-1]
        and not (first.is_money or second.is_money)
    )
