"""Compares answers that are written in LaTeX, as MATH's are. Nothing is computed or rearranged."""

import re

from hla_jax.evaluation.scoring.numerals import as_number, format_value

_COMMAND = re.compile(r"\\(?:[dt]?frac|sqrt|pi|left|text|circ|infty|begin|cdot|times)(?![A-Za-z])")
_STYLED = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox) ?\{([^{}]*)\}")
_DELIMITED = re.compile(r"(?<!\\)\$([^$]{1,500})(?<!\\)\$|\\\((.{1,500}?)\\\)|\\\[(.{1,500}?)\\\]", re.DOTALL)
_IRRELEVANT = (
    r"\\(?:left|right|displaystyle)(?![a-z])|\\?\$",
    r"\^ ?\{?\\circ\}?|\u00b0|\\?%",
    r"(?<=[\d}])(?:\s|\\[ ,;])++[a-z]{2}[a-z ]*+(?:\^\{?[23]\}?)?\.?$",  # a unit
    r"^\s*[a-z] ?(?:=|\\in\b)",  # the variable that was asked for
)


def has_latex(text: str) -> bool:
    return bool(_COMMAND.search(text))


def without_styles(text: str) -> str:
    return _STYLED.sub(r"\1", text)


def delimited_formulas(text: str) -> list[str]:
    """Returns what stands between dollar signs, or LaTeX's other delimiters."""
    return ["".join(groups) for groups in _DELIMITED.findall(text)]


def canonical(formula: str) -> str:
    """Spells a formula alike whatever its spacing, sizes and units, and a number by its value."""
    text = without_styles(formula).lower().strip()
    for pattern in _IRRELEVANT:
        text = re.sub(pattern, "", text)
    if (value := as_number(text)) is not None:
        return format_value(value)
    text = re.sub(r"(?<!\\)\\[ !,;]|\s", "", re.sub(r"\\[dt]frac", r"\\frac", text))
    return re.sub(r"\{(\w)\}", r"\1", text).removesuffix(".")
