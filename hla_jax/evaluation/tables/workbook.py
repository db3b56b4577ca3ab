"""Reads Excel's .xlsx, with openpyxl."""

import functools
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from hla_jax.errors import HlaError, PromptError, failure_text
from hla_jax.evaluation.tables.records import (
    MAX_TITLE_ROWS,
    IsHeader,
    Record,
    Unreadable,
    below_header,
    choose_sheet,
    is_blank,
    missing_header,
    require_package,
    require_rows,
    require_size,
)
from hla_jax.files import MAX_TEXT_MIB

_LAST_ROW, _MAX_COLUMNS = 1 << 20, 1024
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")

Rows = Iterator[tuple[int, list[Any]]]


def workbook_records(
    file: Path, data: BinaryIO, is_header: IsHeader, sheet: str | int | None
) -> list[Record]:
    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns of the styles that it drops
            _check_archive(file, data)
            return _records(file, data, is_header, sheet)
    except HlaError:
        raise
    except Exception as cause:  # the archive, the XML and each part of a workbook have errors of their own
        raise PromptError(f"{file} is damaged or cut short: {failure_text(cause)}") from None


def _check_archive(file: Path, data: BinaryIO) -> None:
    parts = zipfile.ZipFile(data).infolist()
    if not any(re.fullmatch(r"xl/workbook\d*\.xml", part.filename) for part in parts):
        raise PromptError(f"{file} is a zip archive with no Excel workbook in it; save it as .xlsx or CSV")
    size = sum(part.file_size for part in parts if not part.filename.startswith("xl/media/"))
    require_size(file, size, MAX_TEXT_MIB, "an unpacked workbook")


def _records(file: Path, data: BinaryIO, is_header: IsHeader, sheet: str | int | None) -> list[Record]:
    require_package(file, "openpyxl")
    import openpyxl

    @functools.cache
    def book(data_only: bool) -> Any:
        return openpyxl.load_workbook(data, read_only=True, data_only=data_only, keep_links=False)

    def top(name: str) -> list[tuple[int, list[str]]]:
        rows = itertools.islice(_rows(book, name), MAX_TITLE_ROWS + 1)
        return [(number, ["" if cell is None else str(cell) for cell in cells]) for number, cells in rows]

    tops = {each.title: top(each.title) for each in book(False).worksheets}
    headers = {name: next((row for row in rows if is_header(row[1])), None) for name, rows in tops.items()}
    with_questions = [name for name, header in headers.items() if header and header != tops[name][-1]]
    name = choose_sheet(file, list(tops), with_questions, sheet)
    if not (header := headers[name]):
        searched = tops.values() if sheet is None else [tops[name]]
        raise missing_header(file, (cells for rows in searched for _, cells in rows))
    records = list(below_header(header[1], (row for row in _rows(book, name) if row[0] > header[0]), "row"))
    require_rows(file, len(records))
    return records


def _rows(book: Callable[[bool], Any], name: str) -> Rows:
    """Yields the rows that are not empty. Formulas' values take a second reading, begun at the first one."""
    computed: Rows | None = None
    for number, cells in _cells(book(False)[name]):
        values = list(map(_value, cells))
        if any(cell.data_type == "f" for cell in cells):
            computed = computed or _cells(book(True)[name])
            results = next(row for at, row in computed if at == number)
            values = list(map(_result, cells, results))
        if not all(map(is_blank, values)):
            yield number, values


def _cells(sheet: Any) -> Rows:
    sheet.reset_dimensions()  # programs state them wrongly
    rows = enumerate(itertools.islice(sheet.iter_rows(), _LAST_ROW), 1)
    return ((number, cells[:_MAX_COLUMNS]) for number, cells in rows if cells)


def _result(cell: Any, computed: Any) -> Any:
    if cell.data_type == "f" and computed.value is None and computed.data_type == "n":
        advice = "open and save the workbook in a spreadsheet, or store the cell as text"
        return Unreadable(f"{cell.coordinate} is a formula that was never computed; {advice}")
    return _value(computed)


def _value(cell: Any) -> Any:
    """Returns a cell's value. A percentage and leading zeros, which only its format holds, are kept."""
    value = cell.value
    if cell.data_type == "e":
        return Unreadable(f"{cell.coordinate} holds the error {value}")
    if isinstance(value, str):
        value = _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value)
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if cell.data_type != "n" or value is None:
        return value
    shown = re.sub(r'"[^"]*"|\\.', "", cell.number_format or "")
    if "%" in shown:
        return f"{value * 100:.15g}%"
    if re.fullmatch("00+", shown) and value == int(value):
        return f"{int(value):0{len(shown)}}"
    return value if isinstance(value, int) else float(f"{value:.15g}")  # the digits that Excel shows
