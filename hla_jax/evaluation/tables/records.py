"""What the readers of all formats share: a record, the limits of size, and the rows below a header."""

import importlib.util
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hla_jax.errors import ConfigError, PromptError, brief

MAX_FILE_MIB = 2048  # files with images in them are large
MAX_ROWS = 1_000_000
MAX_TITLE_ROWS = 100

IsHeader = Callable[[Sequence[str]], bool]


class Unreadable(NamedTuple):
    """Stands for a row or a cell that has no usable value."""

    reason: str


class Record(NamedTuple):
    """One row, as the file has it."""

    number: int
    unit: str  # what `number` counts: line, row or item
    names: tuple[str, ...]
    values: Sequence[Any] | Unreadable
    has_lists: bool = True  # whether the format has them; otherwise a list is spelt out as text


def plain_name(name: object) -> str:
    return str(name).replace("\ufeff", "").strip().lower()


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value != value or value == []  # NaN is pandas' empty cell


def require_size(file: Path, size: int, limit_mib: int, kind: str) -> None:
    if size > limit_mib << 20:
        raise PromptError(f"{file} is larger than the {limit_mib:,} MiB allowed for {kind}; split it")


def require_rows(file: Path, count: int) -> None:
    if count > MAX_ROWS:
        raise PromptError(f"{file} has more than the {MAX_ROWS:,} rows allowed; split it")


def require_package(file: Path, package: str) -> None:
    if not importlib.util.find_spec(package):
        raise ConfigError(f"reading {file} needs {package}, which comes with the `eval` extra")


def missing_header(file: Path, rows: Iterable[Sequence[str]]) -> PromptError:
    """Returns the error for a file whose first `rows` have no header. It shows the likeliest one."""
    filled = ([str(cell).strip() for cell in row if not is_blank(cell)] for row in rows)
    if not (names := max(filled, key=len, default=[])):
        return PromptError(f"{file} has no rows")
    return PromptError(
        f"{file} needs a header with the columns prompt and answer, and has {brief(names, 300)}. "
        "If they have other names, give them as --columns prompt=NAME,answer=NAME (columns= in Python)"
    )


def below_header(
    header: Sequence[str], rows: Iterable[tuple[int, Sequence[Any] | Unreadable]], unit: str
) -> Iterator[Record]:
    """Yields the rows of a table of cells, without the empty ones."""
    names, plain = tuple(header), sorted(filter(None, map(plain_name, header)))
    for number, cells in rows:
        if isinstance(cells, Unreadable):
            yield Record(number, unit, (), cells)
        elif filled := [cell for cell in cells if not is_blank(cell)]:
            is_repeated = plain_name(filled[0]) in plain and sorted(map(plain_name, filled)) == plain
            if is_repeated:  # files that were joined have a header each, perhaps in another order
                names = tuple(cell or "" for cell in cells)
            else:
                yield Record(number, unit, names, cells, has_lists=False)


def choose_sheet(file: Path, names: list[str], with_questions: list[str], sheet: str | int | None) -> str:
    """Picks among a workbook's sheets or a JSON object's lists, by name or by position from 1."""
    if sheet is None:
        if with_questions[1:]:
            raise PromptError(
                f"{file} has questions in each of {brief(with_questions, 300)}; "
                "choose one with --sheet (sheet= in Python)"
            )
        return (with_questions or names)[0]
    known = {str(at): name for at, name in enumerate(names, 1)} | {plain_name(name): name for name in names}
    if plain_name(sheet) not in known:
        raise ConfigError(f"--sheet must be one of {brief(names, 300)} for {file}, not {brief(sheet)}")
    return sheet if sheet in names else known[plain_name(sheet)]


def refuse_sheet(file: Path, sheet: str | int | None) -> None:
    if sheet is not None:
        raise ConfigError(f"{file} is a single table; leave out --sheet (sheet= in Python)")
