"""Reads a row's answers and its choices."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hla_jax.errors import PromptError, brief
from hla_jax.evaluation.tables.cells import listed, literal, split_at_bars, text
from hla_jax.evaluation.tables.records import is_blank


class Answers(NamedTuple):
    texts: list[str]
    doubt: str = ""  # for a text that could be one answer or several: how it was read, and how to change that


class Choices(NamedTuple):
    texts: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()


def read_answers(role: str, cells: Mapping[str, Any], has_lists: bool) -> Answers:
    """Reads the cells of one of the answer's roles. Only `answer` leaves open whether a text is a list."""
    if role in ("all_of", "any_of"):
        items = (
            [each for cell in cells.values() for each in listed(cell, "answers")]
            if len(cells) == 1
            else list(cells.values())
        )
        return Answers(_texts(items))
    ((name, cell),) = cells.items()
    if role == "answer_text":
        return Answers(_texts([cell]))
    is_plural = name == "answers"
    if not isinstance(cell, str) or (has_lists and not is_plural):
        return Answers(_texts(_items(cell)))
    as_one = f"is read as one answer; if such cells are lists, give --columns any_of={name}"
    as_several = (
        f"is read as several answers; if such cells are single ones, give --columns answer_text={name}"
    )
    items = _items(literal(cell))
    if len(parts := split_at_bars(cell)) > 1 and items == [cell]:
        return Answers(_texts(parts), as_several) if is_plural and not has_lists else Answers(_texts([cell]))
    if items == [cell] or not (texts := _flat_texts(items)):
        return Answers([] if is_plural and not items else _texts([cell]))
    is_quoted = any(isinstance(item, str) for item in items)  # unlike the interval [0, 1]
    if is_plural and is_quoted:
        return Answers(texts)
    is_list = is_quoted or (is_plural and not has_lists)
    return Answers(texts, as_several) if is_list else Answers(_texts([cell]), as_one)


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # as in SQuAD
        return value["text"]
    return value if isinstance(value, list) else [value]


def _texts(items: Sequence[Any]) -> list[str]:
    return [answer for item in items if (answer := text(item, "answer").strip())]


def _flat_texts(items: Sequence[Any]) -> list[str]:
    try:
        return _texts(items)
    except PromptError:  # a matrix or an object
        return []


def read_choices(cells: Mapping[str, Any]) -> Choices:
    """Reads a column for each choice, or one column with a list, a dict, or labels and texts as in ARC."""
    if len(cells) > 1:
        has_letters = set(cells) <= set(string.ascii_lowercase)
        labels = [name.upper() for name in cells] if has_letters else string.ascii_uppercase
        return _labelled(labels, list(cells.values()))
    value = literal(next(iter(cells.values()), None))
    if isinstance(value, dict):
        if not isinstance(texts := value.get("text"), list):
            return _labelled(list(value), list(value.values()))
        if isinstance(labels := value.get("label"), list) and len(labels) == len(texts):  # type: ignore[assignment]
            return _labelled(labels, texts)
        value = texts
    items = listed(value, "choices")
    if items and all(isinstance(item, dict) and {"label", "text"} <= item.keys() for item in items):
        return _labelled([item["label"] for item in items], [item["text"] for item in items])
    while items and is_blank(items[-1]):
        items = items[:-1]
    if len(items) == 1 and not isinstance(value, list):
        raise PromptError(f"""write the choices as a list like ["a", "b"] or a|b, not {brief(value)}""")
    if any(map(is_blank, items)):  # leaving it out would shift the letters
        raise PromptError(f"one of its choices is empty: {brief(items)}")
    return Choices(tuple(text(item, "choice").strip() for item in items))


def _labelled(labels: Sequence[Any], values: Sequence[Any]) -> Choices:
    pairs = [(label, value) for label, value in zip(labels, values, strict=False) if not is_blank(value)]
    return Choices(
        tuple(text(value, "choice").strip() for _, value in pairs),
        tuple(text(label, "label").strip() for label, _ in pairs),
    )


def names_a_choice(answer: str, choices: Choices, by_letter_only: bool) -> bool:
    """Whether an answer seems to be about these choices. It is only evidence about a column."""
    letters = {label.upper() for label in choices.labels} | set(string.ascii_uppercase[: len(choices.texts)])
    if (marked := re.fullmatch(r"(?s)\(?(\w)(?:[.):].*)?", answer)) and marked[1].upper() in letters:
        return True
    if (several := set(re.sub(r"[\s,;|]", "", answer))) and several <= letters:
        return True
    places = map(str, range(len(choices.texts) + 1))
    known = {each.casefold().removesuffix(".0") for each in (*choices.texts, *places)}
    return not by_letter_only and answer.casefold().removesuffix(".0") in known
