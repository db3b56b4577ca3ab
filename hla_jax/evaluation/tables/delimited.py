"""Reads CSV and TSV, with any title above the header."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from hla_jax.evaluation.tables.records import (
    MAX_TITLE_ROWS,
    IsHeader,
    Record,
    Unreadable,
    below_header,
    missing_header,
)
from hla_jax.files import MAX_TEXT_MIB

_DELIMITERS = ",;\t|"
_MAX_HEADER_CHARACTERS = 100_000
_SPACES = re.compile(" *")

Lines = Iterator[tuple[int, str]]


def delimited_records(file: Path, lines: Lines, is_header: IsHeader) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TEXT_MIB << 20))
    first, delimiter = _find_header(file, lines, is_header)
    rows = _rows(itertools.chain([first], lines), delimiter)
    number, header = next(rows)
    if isinstance(header, Unreadable):
        yield Record(number, "line", (), header)
    else:
        yield from below_header(header, rows, "line")


def _find_header(file: Path, lines: Lines, is_header: IsHeader) -> tuple[tuple[int, str], str]:
    """Returns the header's line and its delimiter. Each line is tried alone: a title may open a quote."""
    delimiters, tried = _DELIMITERS, []
    filled = ((number, line) for number, line in lines if line.strip(" \n\t,;"))
    for number, line in itertools.islice(filled, MAX_TITLE_ROWS + 1):
        if stated := re.fullmatch(r' *"?sep=([^\n" ])"?\n', line, re.IGNORECASE):  # Excel's own hint
            delimiters = stated[1]
            continue
        start = line[:_MAX_HEADER_CHARACTERS]
        splits = {
            each: next(csv.reader([start], delimiter=each, skipinitialspace=True)) for each in delimiters
        }
        for delimiter, names in splits.items():
            if is_header(names):
                return (number, line), delimiter
        tried.append(max(splits.values(), key=len))
    raise missing_header(file, [names for names in tried if names[1:]][:1] or tried[:1])


def _rows(lines: Lines, delimiter: str) -> Iterator[tuple[int, list[str] | Unreadable]]:
    """Yields the header and then each row, with the number of the line on which it starts."""
    taken: list[tuple[int, str]] = []

    def remembered() -> Iterator[str]:
        for numbered in lines:
            taken.append(numbered)
            yield numbered[1]

    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[range] | None = None
    while True:
        taken.clear()
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as cause:
            yield taken[0][0], Unreadable(f"its quotes do not match: {cause}")
            continue
        number, source = taken[0][0], "".join(line for _, line in taken)
        spaces = _leading_spaces(source, cells)
        header = spaces if header is None else header
        if "".join(cells[len(header) :]).strip():
            yield (
                number,
                Unreadable(f"it has more cells than the header; quote a cell that holds {delimiter!r}"),
            )
        else:
            yield number, _indented(source, cells, spaces, header)


def _leading_spaces(source: str, cells: list[str]) -> list[range]:
    """Finds the spaces that `csv` skipped before each cell, which it must do to see a quote after them."""
    spaces, at = [], 0
    for cell in cells:
        start = _SPACES.match(source, at).end()  # type: ignore[union-attr]
        spaces.append(range(at, start))
        quotes = 2 + cell.count('"') if source.startswith('"', start) else 0
        at = start + len(cell) + quotes + 1
    return spaces


def _indented(source: str, cells: list[str], spaces: list[range], header: list[range]) -> list[str]:
    """Gives each unquoted cell its leading spaces back, without those that only lay the file out."""
    is_spaced_out = len(spaces) > 2 and all(len(own) == 1 for own in spaces[1:])  # as in "a, b, c"
    indented = []
    for column, (cell, own, headers) in enumerate(zip(cells, spaces, header, strict=False)):
        is_aligned = column > 0 and bool(headers) and own.stop == headers.stop
        is_quoted = source.startswith('"', own.stop)
        padding = len(headers) or int(column > 0 and is_spaced_out)
        indented.append(cell if is_aligned or is_quoted else " " * (len(own) - padding) + cell)
    return indented
