"""Finds each row of one run in another, whatever their order."""

import collections
import json
from collections.abc import Sequence

from hla_jax.errors import ConfigError, brief
from hla_jax.evaluation.journal import Row

_SHOWN_ROWS = 3
_Key = tuple[str, int]  # a row's identity, and how many equal rows came before it


def shared_columns(a: Sequence[Row], b: Sequence[Row], identity: Sequence[str]) -> list[str]:
    """Returns the columns that both runs have, since an earlier release may lack some."""
    return [name for name in identity if all(any(name in row for row in rows) for rows in (a, b))]


def partners(a: Sequence[Row], b: Sequence[Row], identity: Sequence[str]) -> list[int]:
    """Returns the place in `b` of each row of `a`. It refuses runs whose rows differ."""
    columns = shared_columns(a, b, identity)
    in_a, in_b = _places(a, columns), _places(b, columns)
    if in_a.keys() != in_b.keys():
        lines = [
            f"the runs are over different rows, so they cannot be paired: A has {len(a):,}, B {len(b):,}."
        ]
        lines += _unmatched("A", [a[place] for key, place in in_a.items() if key not in in_b], columns)
        lines += _unmatched("B", [b[place] for key, place in in_b.items() if key not in in_a], columns)
        raise ConfigError("\n".join(lines))
    return [in_b[key] for key in in_a]


def describe(row: Row, columns: Sequence[str]) -> Row:
    """Returns what tells a user which row this is."""
    return {name: row[name] for name in ("line", *columns) if name in row}


def _places(rows: Sequence[Row], columns: Sequence[str]) -> dict[_Key, int]:
    seen, places = collections.Counter[str](), {}
    for place, row in enumerate(rows):
        # Release 143ed6b dropped a prompt's leading spaces.
        cells = [cell.strip() if isinstance(cell := row.get(name), str) else cell for name in columns]
        seen[text := json.dumps(cells, sort_keys=True, default=str)] += 1
        places[text, seen[text]] = place
    return places


def _unmatched(run: str, rows: Sequence[Row], columns: Sequence[str]) -> list[str]:
    if not rows:
        return []
    shown = (describe(row, columns).items() for row in rows[:_SHOWN_ROWS])
    lines = ["  " + ", ".join(f"{name} {brief(value, 60)}" for name, value in row) for row in shown]
    return [f"Only {run} has {len(rows):,}" + (", such as:" if rows[_SHOWN_ROWS:] else ":"), *lines]
