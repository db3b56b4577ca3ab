"""The functions that a user has set on hook points."""

import dataclasses
import functools
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Int


@dataclasses.dataclass(frozen=True)
class HookContext:
    """Says which tokens the rows of a hook's value belong to."""

    name: str
    """The hook point, such as "layers.2.head_out"."""
    positions: Int[Any, " rows"]
    """Each row's position in its sequence."""
    sequences: Int[Any, " rows"]
    """For each row, the index of its prompt or sample in the call, or of its row of `ids` in `llm.model`."""


HookFunction = Callable[[Array, HookContext], Any]
"""Returns the value's replacement, or None to leave it as it is."""


class SelectiveHook:
    """A hook that needs only some positions, so that costly values are not computed for the others."""

    def __call__(self, value: Array, context: HookContext) -> None:
        raise NotImplementedError

    def wanted(self, positions: Int[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class HookSet:
    """The functions at each hook point, in the order in which they run. Two sets are never equal."""

    functions: Mapping[str, tuple[HookFunction, ...]] = dataclasses.field(default_factory=dict)
    unique_id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    """Marks saved results, since nothing can tell whether a later block's functions do the same."""

    def __bool__(self) -> bool:
        return bool(self.functions)

    @property
    def needs_all_keys(self) -> bool:
        """Whether a sequence must be computed from its start, since these points cannot read the cache."""
        return any(name.endswith((".attention_weights", ".index_scores")) for name in self.functions)

    def followed_by(self, added: list[tuple[str, HookFunction]]) -> "HookSet":
        functions = dict(self.functions)
        for name, function in added:
            functions[name] = (*functions.get(name, ()), function)
        return HookSet(functions) if added else self

    def fields_in(self, layer: int | None) -> frozenset[str]:
        """Returns the points in one layer without their prefix, or with None those outside the layers."""
        return self._fields.get(point_name(layer, "")[:-1], frozenset())

    @functools.cached_property
    def _fields(self) -> dict[str, frozenset[str]]:
        fields: dict[str, frozenset[str]] = {}
        for prefix, _, field in (name.rpartition(".") for name in self.functions):
            fields[prefix] = fields.get(prefix, frozenset()) | {field}
        return fields

    def wanted(self, name: str, positions: Int[Any, " rows"]) -> Bool[np.ndarray, " rows"]:
        """Marks the rows that any function at a point needs."""
        needed = np.zeros(len(positions), bool)
        for function in self.functions.get(name, ()):
            needed |= function.wanted(positions) if isinstance(function, SelectiveHook) else True
        return needed


NO_HOOKS = HookSet()


def point_name(layer: int | None, field: str) -> str:
    return field if layer is None else f"layers.{layer}.{field}"
