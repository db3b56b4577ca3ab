"""Gives each record's cells their roles, and warns of columns that may have been meant otherwise."""

import difflib
import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hla_jax.errors import ConfigError, PromptError, brief
from hla_jax.evaluation.scoring.choices import READINGS
from hla_jax.evaluation.scoring.numerals import Tolerance
from hla_jax.evaluation.scoring.rules import MATCHES
from hla_jax.evaluation.tables.answer_cells import read_answers, read_choices
from hla_jax.evaluation.tables.cells import description
from hla_jax.evaluation.tables.columns import ANSWER_ROLES, ROLES, Roles, find_layout, find_roles
from hla_jax.evaluation.tables.records import Record, Unreadable, is_blank, plain_name

_OPTIONAL_ROLES = "choices", "match", "tolerance"  # a column may have such a name by chance
_TEXT_NAMES = "context", "input", "instruction", "passage", "query", "system", "text"
_IMAGE_NAMES = "image_url", "img", "photo", "picture"
_log = logging.getLogger("hla_jax")


class Row(NamedTuple):
    record: Record
    cells: dict[str, Any]  # by the columns' names in lower case
    roles: Roles
    layout: str | None

    def of(self, role: str) -> dict[str, Any]:
        return {name: self.cells[name] for name in self.roles.get(role, ())}

    def value(self, role: str) -> Any:
        return next(iter(self.of(role).values()), None)

    def answer_roles(self) -> list[str]:
        """Returns those that the row fills. A file may have a column for each."""
        return [role for role in ANSWER_ROLES if not all(map(is_blank, self.of(role).values()))]

    def others(self) -> dict[str, Any]:
        used = {name for names in self.roles.values() for name in names}
        if not is_blank(self.value("prompt")):
            used.difference_update(self.roles.get("messages", ()))
        return {name: value for name, value in self.cells.items() if name and name not in used}


def assign_roles(
    file: Path, records: Sequence[Record], given: Roles
) -> tuple[list[Row], list[tuple[int, str]]]:
    """Returns the rows, and the numbers of the records that are none, with the reason."""

    @functools.cache
    def header(written: tuple[str, ...]) -> tuple[list[str], Roles, str | None]:
        names = list(map(plain_name, written))
        return names, (roles := find_roles(names, given)), find_layout(roles, names)

    rows, problems = [], []
    for record in records:
        try:
            if isinstance(record.values, Unreadable):
                raise PromptError(record.values.reason)
            names, roles, layout = header(record.names)
            cells = dict.fromkeys(names) | dict(zip(names, record.values, strict=False))
            rows.append(Row(record, cells, roles, layout))
        except PromptError as error:
            problems.append((record.number, str(error)))
    present = list(dict.fromkeys(name for row in rows for name in row.cells))
    if rows and (absent := [name for names in given.values() for name in names if name not in present]):
        raise ConfigError(f"--columns names {brief(absent[0])}, but {file} has {brief(present, 300)}")
    for role in _OPTIONAL_ROLES:
        if role not in given and _is_unrelated(file, rows, role):
            rows = [row._replace(roles=row.roles | {role: ()}) for row in rows]
    return rows, problems


def _is_unrelated(file: Path, rows: list[Row], role: str) -> bool:
    """Whether a column only shares its name with a role, as `match` does in a quiz about football."""
    if not (filled := [row for row in rows if not all(map(is_blank, row.of(role).values()))]):
        return False
    if role == "choices":
        fits = 2 * sum(map(_answer_names_a_choice, filled)) >= len(filled)
        reason = "most rows have no list there that holds their answer"
    else:
        values = [description(row.value(role)).lower() for row in filled]
        fits = any(value in MATCHES if role == "match" else Tolerance.parse(value) for value in values)
        reason = f"it holds values like {brief(values[0], 40)}"
    if not fits:
        names = "|".join(filled[0].roles[role])
        advice = f"To use it, give --columns '{role}={names}'"
        _log.warning("%s of %s is not read as the %s, since %s. %s.", names, file, role, reason, advice)
    return not fits


def _answer_names_a_choice(row: Row) -> bool:
    choices, roles = read_choices(row.of("choices")), row.answer_roles()
    if len(choices.texts) < 2 or not roles:
        return False
    try:
        answers = read_answers(roles[0], row.of(roles[0]), row.record.has_lists).texts
    except PromptError:  # it is reported with its row
        return False
    # Columns a and b are as often the operands of a sum, whose answer may look like a text or an index.
    readings = ["label"] if row.roles["choices"] == ("a", "b") else READINGS
    return any(choices.places(answers, reading) for reading in readings)


def warn_of_unused(file: Path, rows: Sequence[Row]) -> None:
    """Names the unused columns that look like a part of the question. The others are there to group by."""
    filled = {name for row in rows for name, value in row.others().items() if not is_blank(value)}
    settled = {"answer", "prompt", *_OPTIONAL_ROLES}  # the user chose another column, or has had a warning
    names = [name for name in filled - settled if not name.endswith(("_id", "_type", "_index"))]
    parts = [*_TEXT_NAMES, *_IMAGE_NAMES, *ROLES]
    if unused := sorted(name for name in names if difflib.get_close_matches(name, parts, 1, 0.8)):
        advice = "--columns gives a column a role, as in 'prompt=context|question'"
        _log.warning("These columns of %s are not used: %s. %s.", file, brief(unused), advice)
