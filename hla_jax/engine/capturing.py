"""`LLM.capture`: hooks that keep the values of some points at some positions, and nothing else."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Int

from hla_jax import memory
from hla_jax.engine import hooking
from hla_jax.engine.engine import Engine
from hla_jax.engine.requests import Request
from hla_jax.errors import ConfigError, brief, is_integer
from hla_jax.layers.hook_points import matching_points, row_shapes
from hla_jax.layers.user_hooks import HookContext, SelectiveHook
from hla_jax.prompts.inputs import Tokens

Captured = dict[str, np.ndarray]
Positions = int | slice | Sequence[int] | np.ndarray | None


class _Keeper(SelectiveHook):
    """Writes the rows at `positions` into their places in `arrays`."""

    def __init__(self, positions: Int[np.ndarray, " kept"], arrays: Captured) -> None:
        self._order, self._arrays = np.argsort(positions), arrays
        self._sorted = positions[self._order]

    def wanted(self, positions: Int[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
        return np.isin(positions, self._sorted[self._among(positions)])

    def __call__(self, value: Array, context: HookContext) -> None:
        own = self._among(context.positions)
        # A last axis of positions is only as long as the sequence is so far.
        places: Any = self._order[own], *map(slice, value.shape[1:])
        self._arrays[context.name][places] = np.asarray(value)[self._sorted[own] - context.positions[0]]

    def _among(self, consecutive: Int[np.ndarray, " rows"]) -> slice:
        return slice(*np.searchsorted(self._sorted, [consecutive[0], consecutive[-1] + 1]))


class _Capture(Request):
    def __init__(self, prompt: Tokens, first_logits: int) -> None:
        super().__init__(prompt)
        self._first_logits = first_logits

    def first_wanted(self) -> int:
        return self._first_logits


def capture(
    engine: Engine, prompts: Sequence[Tokens], names: Any, positions: Positions, first_place: int = 0
) -> list[Captured]:
    config = engine.model.config
    patterns = names if isinstance(names, list | tuple | set | frozenset) else [names]
    points = dict.fromkeys(name for pattern in patterns for name in matching_points(config, pattern))
    if not points:
        raise ConfigError("capture needs at least one hook point; llm.hook_points lists them")
    kept = [checked_positions(positions, len(prompt.ids)) for prompt in prompts]
    shapes = [
        {name: (len(own), *(size or len(prompt.ids) for size in row_shapes(config)[name])) for name in points}
        for prompt, own in zip(prompts, kept, strict=True)
    ]
    needed = 4 * sum(math.prod(shape) for each in shapes for shape in each.values())
    memory.require_room("the capture", needed, memory.host_bytes(), "ask for fewer points or positions")

    results, requests = [{name: _unwritten(name, x) for name, x in each.items()} for each in shapes], []
    for place, (prompt, own, arrays) in enumerate(zip(prompts, kept, results, strict=True), first_place):
        keeper, last = _Keeper(own, arrays), len(prompt.ids) - 1
        requests.append(_Capture(prompt, int(own.min()) if "logits" in points else last))
        hooking.bind(requests[-1:], engine.hooks.followed_by([(name, keeper) for name in points]), place)
    engine.run(requests)
    return results


def checked_positions(positions: Any, tokens: int) -> Int[np.ndarray, " kept"]:
    given = slice(None) if positions is None else [positions] if is_integer(positions) else positions
    try:
        kept = np.arange(tokens)[given if isinstance(given, slice) else np.asarray(given)]
    except (IndexError, TypeError, ValueError):
        kept = np.arange(0)
    if kept.ndim != 1 or not kept.size:
        raise ConfigError(
            f"positions must be a list or a slice of some of the prompt's {tokens:,}, not {brief(positions)}"
        )
    return kept


def _unwritten(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Returns an array with the value that a later position has."""
    if name.endswith(".index_scores"):
        return np.full(shape, -np.inf, np.float32)
    return np.zeros(shape, np.int32 if name.endswith("_ids") else np.float32)
