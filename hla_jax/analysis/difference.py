"""`diff`: what changed between two models, and which parts carry over."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hla_jax import outline
from hla_jax.analysis.novelty import leaves, shown
from hla_jax.analysis.subject import FILES, MERGED, Subject, by_pattern, dtype_and_shape, read_subject
from hla_jax.checkpoint.regions import Runs
from hla_jax.checkpoint.shards import DTYPES, StoredTensor
from hla_jax.display import Block, Displayable, Table, format_ranges
from hla_jax.errors import CheckpointError

_CHUNK_VALUES = 1 << 24


@dataclasses.dataclass(frozen=True, repr=False)
class Difference(Displayable):
    a: str
    b: str
    config: list[dict[str, Any]]
    """The settings that differ, each with a `name` and its values in `a` and `b` (None if absent)."""
    parts: list[dict[str, Any]]
    """The model's parts, each with a `name`, a `status` (same, changed, new or removed) and `changes`."""
    tensors: list[dict[str, Any]]
    """Each `pattern`'s `change` (added, removed, reshaped, retyped or revalued), `count`, `a` and `b`."""
    same_tensors: int
    notes: list[str]

    def count(self, change: str) -> int:
        return sum(each["count"] for each in self.tensors if each["change"] == change)

    def as_dict(self) -> dict[str, Any]:
        counts = {f"tensors_{each}": self.count(each) for each in ("added", "removed")}
        return dataclasses.asdict(self) | counts

    def _blocks(self) -> Iterator[Block]:
        yield f"A is {self.a}, and B is {self.b}."
        if self.parts:
            rows = [(each["name"], each["status"], "; ".join(each["changes"])) for each in self.parts]
            yield Table(("Part", "In B", "Changes"), rows, words=3)
        settings = [(each["name"], shown(each["a"]), shown(each["b"])) for each in self.config]
        yield Table(("Setting", "A", "B"), settings, words=3) if settings else "The configs are the same."
        if self.tensors:
            cells = [(t["pattern"], t["change"], t["a"], t["b"], f"{t['count']:,}") for t in self.tensors]
            yield Table(("Tensors", "Change", "A", "B", "Count"), cells, words=4)
        changes = dict.fromkeys(each["change"] for each in self.tensors)
        counts = "".join(f", {self.count(change):,} {change}" for change in changes)
        yield "\n".join([f"Tensors: {self.same_tensors:,} the same{counts}.", *self.notes])


def diff(a: str | os.PathLike[str], b: str | os.PathLike[str], *, values: bool = False) -> Difference:
    """Compares two sources, as `inspect` takes them. With `values`, it reads and compares all weights too."""
    first, second = both = read_subject(a), read_subject(b)
    for each in both:
        if values and each.tensors_from != FILES:
            raise CheckpointError(f"comparing values needs the weights, and {each.name} lacks them")
    old, new = (dict(leaves(each.config)) for each in both)
    config = [{"name": n, "a": old.get(n), "b": new.get(n)} for n in old | new if old.get(n) != new.get(n)]
    changes: dict[str, list[str]] = {}
    for name in {**first.tensors, **second.tensors}:
        change = _change(first.tensors.get(name), second.tensors.get(name), values)
        changes.setdefault(change, []).append(name)
    same, tensors = len(changes.pop("", [])), []
    for change, names in changes.items():
        for pattern, (example, *others) in by_pattern(names).items():
            sides = (dtype_and_shape(s.tensors[example]) if example in s.tensors else "" for s in both)
            row = {"pattern": pattern, "change": change, "count": 1 + len(others)}
            tensors.append(row | dict(zip("ab", sides, strict=True)))
    parts = _parts(first, second)
    return Difference(first.name, second.name, config, parts, tensors, same, _notes(both, values))


def _parts(*both: Subject) -> list[dict[str, Any]]:
    if not all(each.reading.release for each in both):
        return []
    old, new = (outline.parts(each.reading.release.config) for each in both if each.reading.release)
    rows = []
    for name in old | new:
        if name in old and name in new:
            changes = list(changed_settings(old[name], new[name]))
            rows.append({"name": name, "status": "changed" if changes else "same", "changes": changes})
        else:
            settings = [f"{key} {_text(key, value)}" for key, value in new.get(name, {}).items() if value]
            rows.append({"name": name, "status": "new" if name in new else "removed", "changes": settings})
    return rows


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in {**old, **new}:
        if old.get(key) != new.get(key):
            yield f"{key} {_text(key, old.get(key))} -> {_text(key, new.get(key))}"


def _text(key: str, value: Any) -> str:
    return format_ranges(value) if key == "layers" and isinstance(value, list) else shown(value)


def _change(old: Any, new: Any, values: bool) -> str:
    if old is None or new is None:
        return "added" if old is None else "removed"
    if old.dtype and new.dtype and (old.shape, old.dtype) != (new.shape, new.dtype):
        return "reshaped" if old.shape != new.shape else "retyped"
    return "revalued" if values and not _same_bytes(old, new) else ""


def _same_bytes(*both: StoredTensor) -> bool:
    dtype = DTYPES.get(both[0].dtype, DTYPES["U8"])
    count = both[0].size // dtype.itemsize
    for start in range(0, count, _CHUNK_VALUES):
        old, new = parts = np.empty((2, min(_CHUNK_VALUES, count - start)), dtype)
        for tensor, part in zip(both, parts, strict=True):
            tensor.read_into(part, Runs(np.array([start]), len(part)))
        if old.tobytes() != new.tobytes():
            return False
    return True


def _notes(both: tuple[Subject, Subject], values: bool) -> list[str]:
    notes = [] if values else ["Their values were not compared."]
    for letter, each in zip("AB", both, strict=True):
        if each.tensors_from != FILES:
            notes.append(f"The tensors of {letter} are those that {each.tensors_from} implies.")
        if each.adapter:
            state = "merged into its tensors" if each.adapter == MERGED else "left out; see `hla inspect`"
            notes.append(f"The adapter of {letter} is {state}.")
        family = each.reading.family
        if not each.reading.loads:
            notes.append(f"{letter} is not supported, and was read as {family}; see `hla inspect`.")
    return notes
