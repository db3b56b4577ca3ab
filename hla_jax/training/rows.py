"""Lists the rows of training data, from Python or from JSON Lines, each with a name for error messages."""

import collections
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hla_jax.errors import PromptError, brief
from hla_jax.files import expanded, read_text

_SPELT_ROW = re.compile(r'\s*[\[{].*"(messages|text|input_ids|role)"\s*:', re.DOTALL)
_log = logging.getLogger("hla_jax")


class Row(NamedTuple):
    name: str
    content: Any
    """A `PromptError` if the row could not be parsed."""
    folder: Path | None = None
    """Where the relative paths of its images start."""


def rows_of(examples: Any) -> list[Row]:
    if isinstance(examples, os.PathLike):
        rows, name = list(_lines(expanded(examples))), str(examples)
    elif hasattr(type(examples), "columns"):  # a data frame iterates over its columns, or their names
        raise PromptError('examples is a table; give its rows, as in pandas\' to_dict("records")')
    elif isinstance(examples, str | bytes | Mapping) or not isinstance(examples, Iterable):
        raise PromptError(
            "examples must be a list of chats, texts or token ids, or the pathlib.Path of a JSON Lines file, "
            f"not {brief(examples)}"
        )
    else:
        rows, name = [Row(f"examples[{at}]", each) for at, each in enumerate(examples)], "examples"
        if spelt := next(
            (x for x in rows if isinstance(x.content, str) and _SPELT_ROW.match(x.content)), None
        ):
            advice = "For a JSON Lines file, give its pathlib.Path"
            _log.warning(
                "%s is a string that looks like JSON, and is learnt as text. %s.", spelt.name, advice
            )
    if not rows:
        raise PromptError(f"{name} has no rows")
    return rows


def _lines(file: Path) -> Iterator[Row]:
    text = read_text(file, PromptError)
    if _is_json_list(text):
        raise PromptError(
            f"{file} is a JSON list; write one row on each line, without the brackets and commas"
        )
    if re.match(r"\s*\{[ \t]*\n", text):
        raise PromptError(f"{file} has indented JSON; write each row on a single line")
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):
            try:
                content = json.loads(line, object_pairs_hook=_without_repeats)
            except PromptError as error:
                content = error
            except (ValueError, RecursionError) as cause:
                content = PromptError(f"it is not valid JSON: {getattr(cause, 'msg', 'it is too large')}")
            yield Row(f"{file}, line {number}", content, file.parent)


def _is_json_list(text: str) -> bool:
    """Whether the file opens a list of rows. A row may be a list too, but only of messages or ids."""
    return bool(re.match(r'\s*\[\s*(\n|\[|"|\{[^{\n]*"(messages|text|input_ids)"\s*:)', text))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        ((name, _),) = collections.Counter(name for name, _ in pairs).most_common(1)
        raise PromptError(f"{brief(name)} is given twice")
    return fields
