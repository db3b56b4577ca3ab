"""Reads a user's questions from CSV, JSON, Parquet or Excel, as people and programs save them."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from hla_jax.errors import PromptError, brief
from hla_jax.evaluation.scoring.choices import Choices
from hla_jax.evaluation.tables.answer_cells import Answers, read_answers, read_choices
from hla_jax.evaluation.tables.cells import as_messages, description, literal, render_messages, text
from hla_jax.evaluation.tables.columns import is_header, parse_columns
from hla_jax.evaluation.tables.formats import read_records
from hla_jax.evaluation.tables.images import cell_images, with_image_paths
from hla_jax.evaluation.tables.records import is_blank, missing_header
from hla_jax.evaluation.tables.rows import Row, assign_roles, warn_of_unused
from hla_jax.files import expanded

_MAX_PROBLEMS = 10
_RULER_QA = re.compile(r"qa_\d+")  # its tasks in which any one of the outputs is right
_OPENS_MESSAGES = re.compile(r"\s*\[\s*\{")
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
    choices: Choices = Choices()
    layout: str | None = None  # "ruler" or "vlmevalkit", whose own ways of scoring are the defaults
    match: str | None = None  # the row's own, in lower case
    tolerance: str | None = None  # the row's own, such as 0.01 or 1%
    columns: Mapping[str, str] = MappingProxyType({})  # the other columns, by their names in lower case
    unit: str = "line"  # what `line` counts: line, row or item

    def group(self, column: str) -> str:
        """Returns the row's value in a column that metrics are broken down by."""
        if column == "answer" and column not in self.columns:
            return ", ".join(self.answers)
        return self.columns.get(column, "")


def read_questions(
    path: str | os.PathLike[str],
    *,
    columns: Mapping[str, str | Sequence[str]] | str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
) -> list[Question]:
    """Reads every row of a file, or refuses it with the rows that are wrong.

    columns: the column of each role, as {"prompt": "text", "answer": "label"} or "prompt=text,answer=label".
    encoding: that of a text file. By default UTF-8, or UTF-16 if it has a byte-order mark.
    sheet: the name, or position from 1, of a workbook's sheet or of a list in a JSON object.
    """
    file, given = expanded(path), parse_columns(columns)
    records = read_records(file, lambda names: is_header(names, given), encoding, sheet)
    if not records:
        raise PromptError(f"{file} has no rows")
    rows, problems = assign_roles(file, records, given)
    questions, doubts = [], dict[str, str]()
    for row in rows:
        try:
            answers, needs_all = _answers(row, file, is_mapped="all_of" in given)
            questions.append(_question(row, file.parent, answers.texts, needs_all))
        except (ValueError, RecursionError) as error:
            problems.append((row.record.number, str(error)))
            continue
        if answers.doubt and "answer" in row.roles and row.layout != "vlmevalkit":
            where = f"{file}, {row.record.unit} {row.record.number}: {brief(row.value('answer'))}"
            doubts.setdefault(answers.doubt, where)
    headers = {record.names for record in records}
    if not questions and any(headers) and not any(is_header(names, given) for names in headers):
        raise missing_header(file, sorted(headers))
    refuse_rows(file, sorted(problems), records[0].unit)
    for doubt, where in doubts.items():
        _log.warning("%s %s.", where, doubt)
    warn_of_unused(file, rows)
    return _with_shared_images(questions)


def refuse_rows(file: object, problems: list[tuple[int, str]], unit: str = "line") -> None:
    if problems:
        lines = [f"{file}, {unit} {line}: {problem}" for line, problem in problems[:_MAX_PROBLEMS]]
        if rest := problems[_MAX_PROBLEMS:]:
            lines.append(f"and {len(rest):,} more")
        raise PromptError("\n".join(lines))


def _answers(row: Row, file: Path, is_mapped: bool) -> tuple[Answers, bool]:
    """Returns the row's answers, and whether a reply needs all of them."""
    roles = row.answer_roles()
    if roles[1:]:
        names = [row.roles[role][0] for role in roles]
        raise PromptError(
            f"it has answers in both {' and '.join(names)}; "
            f"leave one empty, or choose with --columns {roles[0]}={names[0]} (columns= in Python)"
        )
    if not roles or not (answers := read_answers(roles[0], row.of(roles[0]), row.record.has_lists)).texts:
        raise PromptError("it has no answer")
    is_ruler_qa = row.layout == "ruler" and any(
        map(_RULER_QA.fullmatch, (file.stem, file.absolute().parent.name))
    )
    return answers, roles == ["all_of"] and (is_mapped or not is_ruler_qa)


def _question(row: Row, folder: Path, answers: list[str], needs_all: bool) -> Question:
    prompt, messages = _prompt(row)
    images = _images(row, folder)
    if not (prompt.strip() or images):
        raise PromptError("it has no prompt")
    if hint := text(row.value("hint"), "hint").strip():
        prompt = f"Hint: {hint}\nQuestion: {prompt}"  # as VLMEvalKit words it
    return Question(
        row.record.number,
        prompt,
        answers,
        images,
        messages=messages and with_image_paths(messages, folder),
        answer_prefix=text(row.value("answer_prefix"), "answer_prefix"),
        needs_all=needs_all,
        choices=read_choices(row.of("choices")),
        layout=row.layout,
        match=description(row.value("match")).lower() or None,
        tolerance=text(row.value("tolerance"), "tolerance").strip() or None,
        columns={name: description(value) for name, value in row.others().items()},
        unit=row.record.unit,
    )


def _prompt(row: Row) -> tuple[str, list[dict[str, Any]] | None]:
    parts = [value for value in row.of("prompt").values() if not is_blank(value)]
    if not parts and not is_blank(value := row.value("messages")):
        if not (messages := as_messages(literal(value))):
            raise PromptError(f"the messages must be a list with a role in each, not {brief(value)}")
        return render_messages(messages), messages
    may_be_spelt = not row.record.has_lists and parts and _OPENS_MESSAGES.match(str(parts[0]))
    if len(parts) == 1 and (messages := as_messages(literal(parts[0]) if may_be_spelt else parts[0])):
        return render_messages(messages), messages
    return "\n\n".join(text(part, "prompt") for part in parts or [row.value("prompt") or ""]), None


def _images(row: Row, folder: Path) -> list[Path | bytes]:
    cells = row.of("image")
    if not is_blank(cells.get("image")):
        cells.pop("image_path", None)  # beside `image`, it only says where VLMEvalKit would save it
    return [image for value in cells.values() for image in cell_images(value, folder)]


def _with_shared_images(questions: list[Question]) -> list[Question]:
    """Resolves the image cells that hold another row's `index`, as VLMEvalKit's do to save space."""
    embedded = {
        each.columns["index"].removesuffix(".0"): each.images
        for each in questions
        if "index" in each.columns and any(isinstance(image, bytes) for image in each.images)
    }

    def resolved(each: Question) -> Question:
        match each.images:
            case [Path() as image] if (index := image.name.removesuffix(".0")) in embedded:
                return each._replace(images=embedded[index])
        return each

    return list(map(resolved, questions))
