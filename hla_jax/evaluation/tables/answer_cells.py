"""Reads a row's answers and its choices."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hla_jax.errors import PromptError, brief
from hla_jax.evaluation.scoring.choices import Choices
from hla_jax.evaluation.tables.cells import description, literal, split_at_bars, text
from hla_jax.evaluation.tables.records import is_blank, plain_name

_BRACKETED = re.compile(r"\s*\[.*\]\s*", re.DOTALL)
_AS_ONE = "is read as one answer; if such cells are lists, give --columns any_of={}"
_AS_SEVERAL = "is read as several answers; if such cells are single ones, give --columns answer_text={}"


class Answers(NamedTuple):
    texts: list[str]
    doubt: str = ""  # for a text that could be one answer or several: how it was read, and how to change that


def read_answers(role: str, cells: Mapping[str, Any], has_lists: bool) -> Answers:
    """Reads the cells of one of the answer's roles. Only `answer` leaves open whether a text is a list."""
    if role == "answer_text" or len(cells) > 1:
        return Answers(_texts(list(cells.values())))
    ((column, cell),) = cells.items()
    if not isinstance(cell, str):
        return Answers(_texts(_items(cell)))
    if role == "answer":
        return _one_or_several(cell, column, has_lists)
    if not isinstance(value := literal(cell), str):
        return Answers(_texts(_items(value)))
    if _BRACKETED.fullmatch(cell):
        raise PromptError(f"""write the answers as a list like ["a", "b"], not {brief(cell)}""")
    return Answers(_texts(split_at_bars(cell)))


def _one_or_several(cell: str, column: str, has_lists: bool) -> Answers:
    """Reads a text that may spell a list. That is likelier under a plural, and in a format without lists."""
    one, is_plural, value = _texts([cell]), column == "answers", literal(cell)
    items = split_at_bars(cell) if isinstance(value, str) else _items(value)
    if is_plural and not items:
        return Answers([])
    if items == [cell] or not items or any(isinstance(item, list | tuple | set | dict) for item in items):
        return Answers(one)
    # Quotes tell ['a', 'b'] from the interval [0, 1].
    is_quoted = not isinstance(value, str) and any(isinstance(item, str) for item in items)
    if is_quoted and is_plural:
        return Answers(_texts(items))
    if (is_quoted or is_plural) and not has_lists:
        return Answers(_texts(items), _AS_SEVERAL.format(column))
    return Answers(one, _AS_ONE.format(column))


def _items(value: Any) -> list[Any]:
    """Returns the answers in a list, or in the objects of SQuAD and TriviaQA."""
    if isinstance(value, list):
        return [item.get("text", item) if isinstance(item, dict) else item for item in value]
    if isinstance(value, dict):
        fields = {plain_name(name): field for name, field in value.items()}
        if isinstance(fields.get("text"), list):
            return fields["text"]
        if isinstance(fields.get("aliases"), list):
            return [fields.get("value"), *(x for x in fields["aliases"] if x != fields.get("value"))]
    return [value]


def _texts(items: Sequence[Any]) -> list[str]:
    return [answer for item in items if (answer := text(item, "answer").strip())]


def read_choices(cells: Mapping[str, Any]) -> Choices:
    """Reads a column for each choice, or one column with a list, a dict, or labels and texts as in ARC.

    It refuses nothing, since only some ways of scoring use the choices.
    """
    if len(cells) > 1:
        has_letters = set(cells) <= set(string.ascii_lowercase)
        labels = [name.upper() for name in cells] if has_letters else string.ascii_uppercase
        return _labelled(labels, list(cells.values()))
    value = literal(next(iter(cells.values()), None))
    if isinstance(value, dict):
        texts, own_labels = value.get("text"), value.get("label")
        if not isinstance(texts, list):
            return _labelled(list(value), list(value.values()))
        if isinstance(own_labels, list) and len(own_labels) == len(texts):
            return _labelled(own_labels, texts)
        value = texts
    items: list[Any] = split_at_bars(value) if isinstance(value, str) else [value]
    if isinstance(value, list):
        items = list(value)
    if items and all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in items):
        return _labelled([item["label"] for item in items], [item["text"] for item in items])
    while items and is_blank(items[-1]):  # an earlier gap stays, or the letters would shift
        items.pop()
    return Choices(tuple(map(description, items)))


def _labelled(labels: Sequence[Any], values: Sequence[Any]) -> Choices:
    pairs = [(label, value) for label, value in zip(labels, values, strict=False) if not is_blank(value)]
    return Choices(
        tuple(description(value) for _, value in pairs), tuple(description(label) for label, _ in pairs)
    )
