"""Writes results for other programs: as JSON, and as CSV that a spreadsheet shows as text."""

import csv
import io
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hla_jax.evaluation.estimates import Interval
from hla_jax.evaluation.journal import Row
from hla_jax.files import replacing


def write_json(path: Path, data: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(data, indent=2).encode())


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(text := io.StringIO(newline=""))
    writer.writerow(map(_as_text, names))
    writer.writerows([_as_text(row.get(name)) for name in names] for row in rows)
    with replacing(path) as file:
        file.write(text.getvalue().encode("utf-8-sig", "replace"))  # Excel garbles UTF-8 without a BOM


def strict_json(data: Any) -> Any:
    """Returns a copy with None for each infinity and NaN, which JSON does not have."""
    return json.loads(json.dumps(data), parse_constant=lambda _: None)


def json_interval(interval: Interval) -> list[float | None]:
    return [end if math.isfinite(end) else None for end in interval]


def _as_text(value: Any) -> Any:
    """Escapes a cell that starts like a formula, which a spreadsheet would run."""
    value = json.dumps(value, ensure_ascii=False) if isinstance(value, list | tuple | dict) else value
    if isinstance(value, str) and (
        value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r"))
    ):
        return f"'{value}"
    return value
