"""Runs a user's hooks on the host, between the pieces of a layer's program."""

import dataclasses
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from hla_jax.errors import ConfigError, NonFiniteError, brief
from hla_jax.layers.hooks import RULED_OUT
from hla_jax.layers.stage import StageContext
from hla_jax.layers.user_hooks import HookContext, HookSet, point_name

_READ_ONLY = "attention_weights", "index_scores", "index_queries"
_FLOORED = "logits", "router_logits", "expert_scores", "log_decay"


@dataclasses.dataclass(frozen=True)
class HookedRows:
    """The rows of a step that one call of a hook gets."""

    hooks: HookSet
    rows: Any
    """A slice. Those of a whole batch, with padding between its ranks, are an array of indices."""
    positions: Int[Any, " rows"]
    sequences: Int[Any, " rows"]
    earlier_keys: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    """By hook point, the keys of the sequence's earlier steps, for points that are computed from them."""
    fail: Callable[[Exception], None] | None = None
    """Takes a hook's error, so that other requests go on. Without it, the error is raised."""

    def part(self, start: int, stop: int) -> "HookedRows":
        """Returns some of the rows, counted from the first."""
        rows = range(self.rows.start, self.rows.stop)[start:stop]
        arrays = {"positions": self.positions[start:stop], "sequences": self.sequences[start:stop]}
        return dataclasses.replace(self, rows=slice(rows.start, rows.stop), **arrays)

    def call(self, name: str, value: Any, count: int | None = None) -> Any:
        """Passes the value of these rows through the hooks at a point. Ids must stay below `count`."""
        context, before = HookContext(name, self.positions, self.sequences), value
        try:
            for function in self.hooks.functions.get(name, ()):
                # A copy, since the hook may keep it, and JAX may share a NumPy array's memory.
                given = jnp.asarray(value.copy()) if isinstance(value, np.ndarray) else value
                if (result := function(given, context)) is not None and result is not given:
                    value = _checked(name, given, result, count)
        except Exception as error:
            if not self.fail:
                raise
            self.fail(error)
            return before
        return value


class HookRequest(Protocol):
    """What a traced layer asks of the host. It is static, and answers itself."""

    @property
    def field(self) -> str: ...

    def answer(self, runner: "HookRunner", name: str, *arrays: Any) -> Sequence[Any]: ...


class Point(NamedTuple):
    """A value with a row for each token, which the hooks may replace."""

    field: str
    id_count: int | None = None

    def answer(self, runner: "HookRunner", name: str, *arrays: Any) -> Sequence[Any]:
        (value,) = arrays
        for each in runner.calls:
            if each.hooks.wanted(name, each.positions).any():
                own = value[each.rows]
                if (new := each.call(name, own, self.id_count)) is not own:
                    value = runner.replace(value, each.rows, new)
        return [value]


@dataclasses.dataclass(frozen=True)
class HookRunner:
    """The hooks of one step, or of one call of the model."""

    calls: Sequence[HookedRows]
    prompts: Sequence[HookedRows]
    """The same rows, apart for each prompt."""
    xp: Any = np
    """NumPy in the engine, where no shape should be compiled. `jax.numpy` where values may be traced."""

    def fields_in(self, layer: int | None) -> frozenset[str]:
        return frozenset().union(*(each.hooks.fields_in(layer) for each in self.calls))

    def apply(self, stage: StageContext, name: str, value: Array) -> Array:
        """Runs the hooks at a point outside the layers."""
        return self.answer(stage, None, Point(name), value)[0] if name in self.fields_in(None) else value

    def answer(self, stage: StageContext, layer: int | None, request: HookRequest, *arrays: Array) -> Any:
        name = point_name(layer, request.field)
        if self.xp is jnp:
            return request.answer(self, name, *arrays)
        return stage.put_by_rank(request.answer(self, name, *map(stage.fetch, arrays)))

    def replace(self, whole: Any, index: Any, part: Any) -> Any:
        if self.xp is jnp:
            return whole.at[index].set(part)
        whole = whole if whole.flags.writeable else whole.copy()  # what a device gave is copied once
        whole[index] = part
        return whole


def require_outside_hook(hooks: HookSet | None = None) -> None:
    """Refuses a call from inside one of these hooks, or with None from inside any."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is HookedRows.call.__code__)
    if any(hooks in (None, frame.f_locals["self"].hooks) for frame in frames):
        raise ConfigError("a hook cannot call the model that runs it; compute what it needs beforehand")


def _checked(name: str, given: Array, result: Any, count: int | None) -> Any:
    hook, field = f"the hook at {name}", name.rpartition(".")[2]
    if not isinstance(result, jax.Array | np.ndarray):
        raise ConfigError(f"{hook} must return an array or None, not {brief(result)}")
    if field in _READ_ONLY:
        raise ConfigError(f"{name} is read-only, so its hook must return None; index_ids can be replaced")
    if result.shape != given.shape:
        raise ConfigError(
            f"{hook} was given the shape {list(given.shape)}, and returned {list(result.shape)}"
        )
    is_float = jnp.issubdtype(given.dtype, jnp.floating)
    if not is_float and not jnp.issubdtype(result.dtype, jnp.integer):
        raise ConfigError(f"{hook} must return integer ids, not {result.dtype}")
    is_traced = isinstance(result, jax.core.Tracer) or isinstance(given, jax.core.Tracer)
    xp = jnp if is_traced else np
    result = xp.maximum(xp.asarray(result), RULED_OUT) if field in _FLOORED else xp.asarray(result)
    result = result.astype(given.dtype)
    if is_traced:
        return result
    if count and (outside := result[(result < 0) | (result >= count)]).size:
        raise ConfigError(f"{hook} returned the id {outside[0]}, which is not from 0 to {count - 1}")
    if is_float and not np.isfinite(result).all() and np.isfinite(given).all():
        raise NonFiniteError(f"{hook} returned NaN or infinity")
    return result
