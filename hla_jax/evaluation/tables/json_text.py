"""Reads JSON Lines, and JSON documents: an array, an object that wraps one, or what pandas writes."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hla_jax.errors import PromptError
from hla_jax.evaluation.tables.records import (
    IsHeader,
    Record,
    Unreadable,
    choose_sheet,
    refuse_sheet,
    require_size,
)
from hla_jax.files import MAX_TEXT_MIB


class WrittenNumber(str):
    """A number of a JSON file, as it was written, so that 1.50 keeps its last digit."""


_DECODER = json.JSONDecoder(parse_int=WrittenNumber, parse_float=WrittenNumber)
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


def json_records(
    file: Path, lines: Iterator[tuple[int, str]], is_header: IsHeader, sheet: str | int | None
) -> Iterator[Record]:
    rest = ((number, content) for number, line in lines if (content := line.strip().lstrip("\ufeff")))
    start = list(itertools.islice(rest, 2))
    filled = itertools.chain(start, rest)
    if start and _is_document(*(content for _, content in start)):
        values = _document_values(file, filled)
        if len(values) > 1:
            refuse_sheet(file, sheet)
        for line, value in values:
            if (items := _items(file, value, is_header, sheet)) is None:
                yield _record(line, "line", value)
            elif len(values) > 1:
                raise PromptError(f"{file}, line {line}: a list must be the file's only JSON value")
            else:
                yield from (_record(number, "item", item) for number, item in enumerate(items, 1))
        return
    refuse_sheet(file, sheet)
    for number, content in filled:
        try:
            yield _record(number, "line", _DECODER.decode(content))
        except (ValueError, RecursionError) as cause:
            yield Record(number, "line", (), Unreadable(_invalid(cause)))


def _is_document(first: str, second: str = "") -> bool:
    """Tells a document from JSON Lines by its first two lines, of which one may be damaged."""
    if first.startswith("{") and second:
        return first.endswith("[") or not (first.endswith("}") or second.startswith("{"))
    return first.startswith(("[", "{"))


def _invalid(cause: Exception) -> str:
    return f"it is not valid JSON: {getattr(cause, 'msg', 'nested too deeply')}"


def _record(number: int, unit: str, value: Any) -> Record:
    if not isinstance(value, dict):
        return Record(number, unit, (), Unreadable(f"each {unit} must be one JSON object"))
    return Record(number, unit, tuple(value), list(value.values()))


def _document_values(file: Path, lines: Iterator[tuple[int, str]]) -> list[tuple[int, Any]]:
    """Returns each value with its first line. There are several where `jq` has indented JSON Lines."""
    parts, size, last = [], 0, 1
    for number, content in lines:
        parts.append("\n" * (number - last) + content)
        require_size(file, size := size + len(parts[-1]), MAX_TEXT_MIB, "JSON that is not JSON Lines")
        last = number
    text, values, line, counted, end = "".join(parts), [], 1, 0, 0
    while (start := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as cause:
            raise PromptError(f"{file}, line {getattr(cause, 'lineno', line)}: {_invalid(cause)}") from None
        values.append((line, value))
    return values


def _items(file: Path, value: Any, is_header: IsHeader, sheet: str | int | None) -> list[Any] | None:
    """Returns the rows that a value holds, or None if it is one row itself."""
    if isinstance(value, dict) and not is_header(list(value)):
        if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
            value = [value["columns"], *value["data"]]  # pandas' orient="split"
        elif lists := [name for name, each in value.items() if _holds_rows(each)]:
            with_questions = [name for name in lists if is_header(list(value[name][0]))]
            return value[choose_sheet(file, lists, with_questions, sheet)]
    refuse_sheet(file, sheet)
    if _is_list_of(value, list):
        names = list(map(str, value[0]))
        return [dict(zip(names, row, strict=True)) if len(row) == len(names) else row for row in value[1:]]
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    columns = list(value.values())
    if _is_list_of(columns, dict):
        if is_header(list(columns[0])) or all(map(str.isdigit, value)):  # orient="index"
            return columns
        keys = dict.fromkeys(key for column in columns for key in column)  # orient="columns"
        return [{name: column.get(key) for name, column in value.items()} for key in keys]
    is_table = _is_list_of(columns, list) and len(set(map(len, columns))) == 1
    if is_table and not any(_is_list_of(column, dict) for column in columns):  # messages make one row
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return None


def _holds_rows(value: Any) -> bool:
    return _is_list_of(value, dict) and not {"role", "content"} <= value[0].keys()


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)
