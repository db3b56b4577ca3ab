"""Lists the rows of training data, from Python or from JSON Lines, each with a name for error messages."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hla_jax.errors import PromptError, brief
from hla_jax.files import expanded, read_text


class Row(NamedTuple):
    name: str
    content: Any
    """A `PromptError` if the row could not be parsed."""
    folder: Path | None = None
    """Where the relative paths of its images start."""


def rows_of(examples: Any) -> list[Row]:
    if isinstance(examples, os.PathLike):
        rows, name = list(_lines(expanded(examples))), str(examples)
    elif isinstance(examples, str | bytes | Mapping) or not isinstance(examples, Iterable):
        raise PromptError(
            "examples must be a list of chats, texts or token ids, or the pathlib.Path of a JSON Lines file, "
            f"not {brief(examples)}"
        )
    else:
        rows, name = [Row(f"examples[{at}]", each) for at, each in enumerate(examples)], "examples"
    if not rows:
        raise PromptError(f"{name} has no rows")
    return rows


def _lines(file: Path) -> Iterator[Row]:
    text = read_text(file, PromptError)
    if re.match(r'\s*\[\s*(\n|\{\s*"(messages|text|input_ids)")', text):
        raise PromptError(
            f"{file} is a JSON list; write one row on each line, without the brackets and commas"
        )
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().lstrip("\ufeff"):
            try:
                content = json.loads(line)
            except (ValueError, RecursionError) as cause:
                content = PromptError(f"it is not valid JSON: {getattr(cause, 'msg', 'it is too large')}")
            yield Row(f"{file}, line {number}", content, file.parent)
