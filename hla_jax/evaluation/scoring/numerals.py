"""Reads numbers as pandas, spreadsheets, people and models write them."""

import re
from fractions import Fraction
from typing import NamedTuple

from hla_jax.errors import ConfigError, brief

_MAX_CHARACTERS = 400  # a longer run of digits is compared as text
_UNSIGNED = r"""(?P<digits>
      [1-9]\d{0,2}(?:,\d{3})++(?!\d)(?:\.\d++)?
    | (?<!\d,)\d++,(?!(?<=[1-9],)\d{3}(?!\d))\d++(?![.,]\d|[)\]])  # a decimal comma, but no list or pair
    | \d++(?:\.\d++)?
    | \.\d++
    )
    (?:e(?P<exponent>[-+]?\d{1,3})(?!\d)|\ ?[x\u00d7*]\ ?10\^\{?(?P<power>[-+]?\d{1,3})(?!\d)\}?)?"""
_CURRENCIES = "$\u20ac\u00a3\u00a5"
# Scripts without spaces may touch a number. A hyphen after a word or a number is no sign.
_START = r"(?<![0-9a-z\u00c0-\u052f])(?<!\d\.)(?!(?<=\w)\.)"
_NUMERAL = re.compile(
    rf"{_START}(?P<sign>[-+])?(?P<currency>[{_CURRENCIES}])?{_UNSIGNED}", re.VERBOSE | re.IGNORECASE
)
_DENOMINATOR = re.compile(r"/(\d{1,30})(?![.,/]?\d)")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_MIXED_NUMBER = re.compile(r"(?<![\d.,/])(\d{1,9}) (\d{1,9})/(\d{1,9})(?![\d/])")
# In a text whose numbers have all become 0: a function, a power, an operation, or a list of several.
_EXPRESSION = re.compile(
    r"""\\(?:sqrt|pi|[dt]?frac|binom|log|ln|sin|cos|tan) | [\u221a\u03c0]
      | 0\^(?!\{?\\circ) | 0\ ?(?:[-+*\u00d7:,]|or)\ ?0""",
    re.VERBOSE,
)
_LATEX = (
    (r"(?<=\d)(?=\\[dt]?frac)", " "),
    (r"\\[dt]?frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))", r"\1\2/\3\4"),
    (r"\{,\}|,\\!|(?<=\d)(?:\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
    (r"\\(?:times|cdot)", "*"),
    (r"\\([$%])", r"\1"),
    ("\N{MINUS SIGN}", "-"),
)


class Numeral(NamedTuple):
    value: Fraction
    digits: str  # as written, without the sign, the currency and the exponent
    start: int
    stop: int
    is_money: bool


class Tolerance(NamedTuple):
    size: Fraction = Fraction(0)
    is_relative: bool = False

    @classmethod
    def parse(cls, text: str) -> "Tolerance | None":
        size = as_number(text.strip().removeprefix("\N{PLUS-MINUS SIGN}"))
        if size is None or size < 0:
            return None
        return cls(size / 100, is_relative=True) if "%" in text else cls(size)

    @classmethod
    def read(cls, given: object) -> "Tolerance":
        if (tolerance := cls.parse(str(given))) is None:
            raise ConfigError(
                f"--tolerance (tolerance=) is absolute, as 0.01, or relative, as 1%; not {brief(given)}"
            )
        return tolerance

    def allows(self, value: Fraction, answer: Fraction) -> bool:
        return abs(value - answer) <= self.size * (abs(answer) if self.is_relative else 1)


def numerals(text: str) -> list[Numeral]:
    """Returns the decimal numbers in a text."""
    found = []
    for match in _NUMERAL.finditer(text):
        if len(digits := match["digits"]) <= _MAX_CHARACTERS:
            plain = digits.replace(",", "" if _GROUPED.fullmatch(digits) else ".")
            value = Fraction(f"{match['sign'] or ''}{plain}e{match['exponent'] or match['power'] or 0}")
            found.append(Numeral(value, digits, *match.span(), bool(match["currency"])))
    return found


def quantities(text: str) -> list[Numeral]:
    """Returns the numbers in a text, where fractions and LaTeX's spellings count too."""
    text, found = _without_latex(text), list[Numeral]()
    for numeral in numerals(text):
        if found and numeral.start < found[-1].stop:
            continue
        if (below := _DENOMINATOR.match(text, numeral.stop)) and int(below[1]):
            numeral = numeral._replace(value=numeral.value / int(below[1]), stop=below.end())
        found.append(numeral)
    return found


def as_number(text: str) -> Fraction | None:
    """Returns the value of a text that is one number, perhaps with a currency or a percent sign."""
    if not re.search(r"\d", text):  # most choices, which are tried for every row
        return None
    text = _without_latex(text).strip(f" \n*{_CURRENCIES}").removesuffix(".").rstrip(" %")
    found = quantities(text)
    return found[0].value if found and (found[0].start, found[0].stop) == (0, len(text)) else None


def is_expression(text: str) -> bool:
    """Whether a text's numbers are only parts of its value, as in 2^10, 2 + 3, or "2 or 3"."""
    return bool(_EXPRESSION.search(_NUMERAL.sub("0", _without_latex(text))))


def format_value(value: Fraction) -> str:
    """Spells equal numbers alike."""
    is_decimal = value.denominator > 1 and abs(value) < 1e15 and Fraction(repr(float(value))) == value
    return repr(float(value)) if is_decimal else str(value)


def _without_latex(text: str) -> str:
    for pattern, replacement in _LATEX:
        text = re.sub(pattern, replacement, text)
    return _MIXED_NUMBER.sub(_as_one_fraction, text)


def _as_one_fraction(mixed: re.Match[str]) -> str:
    whole, above, below = map(int, mixed.groups())
    return f"{whole * below + above}/{below}" if above < below else mixed[0]
