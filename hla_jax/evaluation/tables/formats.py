"""Tells a file's format from its first bytes, and reads its records."""

import io
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from hla_jax.errors import PromptError
from hla_jax.evaluation.tables.delimited import delimited_records
from hla_jax.evaluation.tables.json_text import json_records
from hla_jax.evaluation.tables.parquet import parquet_records
from hla_jax.evaluation.tables.records import (
    MAX_FILE_MIB,
    IsHeader,
    Record,
    refuse_sheet,
    require_rows,
    require_size,
)
from hla_jax.evaluation.tables.workbook import workbook_records
from hla_jax.files import MAX_TEXT_MIB, decoding, refuse_lfs_pointer

_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password; save it as .xlsx, without a password",
    b"\x1f\x8b": "compressed with gzip; unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"\xff\xff\xff\xff": "an Arrow stream; save it as Parquet",
    b"%PDF-": "a PDF; give the table as CSV or .xlsx",
}
_STARTS_AS_JSON = re.compile(r"""\s*(\{\s*(["'}]|$)|\[\s*([\[\]{]|$))""")  # a title may be "[Draft] Quiz"


def read_records(
    file: Path, is_header: IsHeader, encoding: str | None, sheet: str | int | None
) -> list[Record]:
    try:
        with file.open("rb") as data:
            require_size(file, os.fstat(data.fileno()).st_size, MAX_FILE_MIB, "a file of questions")
            records = []
            for record in _records(file, data, is_header, encoding, sheet):
                records.append(record)
                require_rows(file, len(records))
            return records
    except OSError as cause:
        raise PromptError(f"cannot read {file}: {cause.strerror or cause}") from None


def _records(
    file: Path, data: io.BufferedReader, is_header: IsHeader, encoding: str | None, sheet: str | int | None
) -> Iterator[Record]:
    start = data.peek(64)[:64]
    refuse_lfs_pointer(file, start)
    for signature, advice in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise PromptError(f"{file} is {advice}")
    if start.startswith(b"PK\x03\x04"):
        yield from workbook_records(file, data, is_header, sheet)
    elif start.startswith(b"PAR1\x15") or (start.startswith(b"PAR1") and file.suffix.lower() == ".parquet"):
        refuse_sheet(file, sheet)
        yield from parquet_records(file, data)
    else:
        with decoding(data, file, encoding) as text:
            rest = itertools.dropwhile(lambda numbered: not numbered[1].strip(), _lines(file, text))
            if (first := next(rest, None)) is None:
                return
            lines = itertools.chain([first], rest)
            if _STARTS_AS_JSON.match(first[1]) or file.suffix.lower() in (".json", ".jsonl", ".ndjson"):
                yield from json_records(file, lines, is_header, sheet)
            else:
                refuse_sheet(file, sheet)
                yield from delimited_records(file, lines, is_header)


def _lines(file: Path, text: TextIO) -> Iterator[tuple[int, str]]:
    """Yields the numbered lines. Their size is counted too, since a pipe does not state its own."""
    size = 0
    for number, line in enumerate(iter(lambda: text.readline((MAX_TEXT_MIB << 20) + 1), ""), 1):
        require_size(file, len(line), MAX_TEXT_MIB, "one line")
        require_size(file, size := size + len(line), MAX_FILE_MIB, "a file of questions")
        if number == 1 and "\0" in line[:8]:  # binary data, or UTF-16 without its mark, may be valid UTF-8
            raise UnicodeError
        yield number, line.removeprefix("\ufeff")  # files that were joined have a mark each
