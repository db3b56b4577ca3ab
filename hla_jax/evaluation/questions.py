"""Reads a user's prompts, images and answers from JSON Lines or CSV, as people save them."""

import csv
import io
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from hla_jax.errors import PromptError, brief
from hla_jax.files import MAX_TEXT_MIB, expanded, read_text

_COLUMNS = {
    "prompt": ("prompt", "question"),
    "answer": ("answer", "answers"),
    "image": ("image", "images", "image_path"),
}
_NAMES = {name: column for column, names in _COLUMNS.items() for name in names}
_MAX_PROBLEMS = 10
_log = logging.getLogger("hla_jax")


class Question(NamedTuple):
    """One row of a user's file."""

    line: int  # where the format has no lines, the sheet's row or the item's number, from 1
    prompt: str  # without the choices; for `messages`, a rendering to read
    answers: list[str]  # never empty; with `choices`, a letter, an index or a text, as the file has it
    images: list[Path | bytes]
    messages: list[dict[str, Any]] | None = None
    answer_prefix: str = ""  # how the reply begins, as in RULER: after the prompt, or after its chat template
    needs_all: bool = False  # otherwise any one of the answers is right
    choices: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # the file's own name for each choice, such as A or 1, if it has any
    layout: str | None = None  # "ruler" or "vlmevalkit", whose own ways of scoring are the defaults
    match: str | None = None  # the row's own, in lower case
    tolerance: str | None = None  # the row's own, such as 0.01 or 1%
    columns: Mapping[str, str] = MappingProxyType({})  # the other columns, by their names in lower case


def read_questions(
    path: str | os.PathLike[str],
    *,
    columns: Mapping[str, str] | str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> list[Question]:
    text = read_text(file := expanded(path), PromptError)
    is_json = text.lstrip().startswith("{") or file.suffix.lower() in (".jsonl", ".ndjson", ".json")
    if re.match(r"\s*\[", text):
        raise PromptError(
            f"{file} is a JSON list; write one object on each line, without the brackets and commas"
        )
    questions, problems, names = [], [], set[str]()
    for line, record in _json_lines(text) if is_json else _csv_rows(text, file):
        try:
            if isinstance(record, str):
                raise PromptError(record)
            questions.append(_question(line, pairs := list(record), file.parent))
            names.update(name.strip().lower() for name, _ in pairs)
        except PromptError as error:
            problems.append((line, str(error)))
    refuse_rows(file, problems)
    if not questions:
        raise PromptError(f"{file} has no rows")
    if ignored := sorted(names - {*_NAMES, "id", ""}):
        _log.warning("These columns of %s are not used: %s.", file, brief(ignored))
    return questions


def refuse_rows(file: object, problems: list[tuple[int, str]]) -> None:
    if problems:
        lines = [f"{file}, line {line}: {problem}" for line, problem in problems[:_MAX_PROBLEMS]]
        more = [f"and {len(problems) - _MAX_PROBLEMS:,} more"] * (len(problems) > _MAX_PROBLEMS)
        raise PromptError("\n".join(lines + more))


def _json_lines(text: str) -> Iterator[tuple[int, Any]]:
    """Yields each line's number, with its (name, value) pairs or an error message."""
    for line, content in enumerate(text.split("\n"), 1):
        try:
            if content := content.strip().lstrip("\ufeff"):
                record = json.loads(content, parse_int=str, parse_float=str)  # 1.50 stays as it was written
                is_object = isinstance(record, dict)
                yield line, record.items() if is_object else "each line must be one JSON object"
        except (ValueError, RecursionError) as cause:
            yield line, f"it is not valid JSON: {getattr(cause, 'msg', 'nested too deeply')}"


def _csv_rows(text: str, file: Path) -> Iterator[tuple[int, Any]]:
    if stated := re.match(r'\s*"?sep=(.)"?\n', text, re.IGNORECASE):  # Excel's own hint
        text = "\n" * stated[0].count("\n") + text[stated.end() :]
    first = next((line for line in io.StringIO(text) if line.strip(" \n\t,;")), "")

    def header(delimiter: str) -> list[str]:
        return next(csv.reader([first[:10_000]], delimiter=delimiter, skipinitialspace=True), [])

    candidates = stated[1] if stated else ",;\t"
    delimiter = max(candidates, key=lambda each: sum(map(bool, map(_column, header(each)))))
    names = header(delimiter)
    if first and not {"prompt", "answer"} <= set(map(_column, names)):
        raise PromptError(
            f"{file} needs a header with the columns prompt and answer, and has {brief(first.strip())}"
        )
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_MIB << 20))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    seen_header = False
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as cause:
            yield line, f"its quotes do not match: {cause}"
            continue
        if cells is None:
            return
        if seen_header and "".join(cells[len(names) :]).strip():
            yield line, f"it has more cells than the header; quote a cell that holds {delimiter!r}"
        elif "".join(cells).strip():
            if seen_header and _plain(cells) != _plain(names):  # concatenated files repeat the header
                yield line, zip(names, cells, strict=False)
            seen_header = True


def _plain(cells: list[str]) -> list[str]:
    return [cell.strip(" \ufeff").lower() for cell in cells]


def _column(name: str) -> str | None:
    return _NAMES.get(name.strip().lower())


def _question(line: int, pairs: Any, folder: Path) -> Question:
    record: dict[str, Any] = {}
    for name, value in pairs:
        if column := _column(name):
            if column in record:
                raise PromptError(f"it gives the {column} twice")
            record[column] = value
    prompt, answers, images = record.get("prompt") or "", _texts(record, "answer"), _texts(record, "image")
    if not isinstance(prompt, str):
        raise PromptError(f"the prompt must be text, not {brief(prompt)}")
    if not answers or not (prompt.strip() or images):
        raise PromptError(f"it has no {'prompt' if answers else 'answer'}")
    names = (name.strip() for cell in images for name in cell.split("|") if name.strip())
    return Question(line, prompt, answers, [_image_path(folder, name) for name in names])


def _texts(record: Mapping[str, Any], column: str) -> list[str]:
    given = record.get(column)
    items = given if isinstance(given, list) else [given]
    values = [json.dumps(x) if isinstance(x, bool) else x for x in items]
    if not all(isinstance(value, str | None) for value in values):
        raise PromptError(f"the {column} must be text, or a list of texts, not {brief(given)}")
    return [value.strip() for value in values if value and value.strip()]


def _image_path(folder: Path, name: str) -> Path:
    """Resolves `name` relative to `folder`, with either kind of slash."""
    return folder / (name if os.path.exists(folder / name) else name.replace("\\", "/"))  # noqa: PTH110
