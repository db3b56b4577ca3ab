"""Detects changes to a loaded model. New weights invalidate everything cached, and the rest is refused."""

import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from hla_jax.errors import ConfigError, brief
from hla_jax.layers.model import Model

_ABSENT = object()


class _Outline(NamedTuple):
    """A module as it was loaded. It refers to no weight, so that replaced ones are freed."""

    kind: type
    attributes: dict[str, Any]  # an `_Outline`, a `_Weight`, or a static value such as a config


class _Weight:
    """What the engine's programs expect of one weight, and the value that they last had."""

    def __init__(self, path: str, value: Any, on_mesh: bool) -> None:
        self.path, self.shape, self.dtype = path, value.shape, value.dtype
        self.sharding = getattr(value, "sharding", None) if on_mesh else None
        self.seen = _reference(value)

    def require_fitting(self, value: Any) -> None:
        if not isinstance(value, jax.Array | np.ndarray):
            raise ConfigError(f"the weight {self.path} must be a JAX or NumPy array, not {brief(value)}")
        if value.shape != self.shape:
            rule = f"the model was loaded with {list(self.shape)}"
            if self.sharding:
                rule = f"on this mesh it must have {list(self.shape)}, which includes any padding with zeros"
            raise ConfigError(f"the weight {self.path} has shape {list(value.shape)}, but {rule}")
        are_floats = (jnp.issubdtype(each, jnp.floating) for each in (value.dtype, self.dtype))
        if value.dtype != self.dtype and not all(are_floats):
            raise ConfigError(f"the weight {self.path} is {value.dtype}, but was loaded as {self.dtype}")

    def on_device(self, value: np.ndarray) -> jax.Array:
        """Copies a NumPy array. Its owner may change it in place, and setting it again must then show."""
        copy = np.array(value, jax.dtypes.canonicalize_dtype(value.dtype))
        if self.sharding:
            return jax.make_array_from_callback(copy.shape, self.sharding, copy.__getitem__)
        return jax.device_put(copy)


class WeightWatch:
    def __init__(self, model: Model) -> None:
        self._model, self._outline = model, _outline(model, "", model.mesh is not None)

    def changes(self) -> list[tuple[_Weight, nnx.Variable]]:
        """Returns the weights that were replaced since `accept`. Raises for a change that cannot be run."""
        found: list[tuple[_Weight, nnx.Variable]] = []
        _compare(self._outline, self._model, "", found)
        return found

    def accept(self, changes: list[tuple[_Weight, nnx.Variable]]) -> None:
        for weight, variable in changes:
            if isinstance(value := variable.get_raw_value(), np.ndarray):
                variable.set_raw_value(value := weight.on_device(value))
            weight.seen = _reference(value)


def _outline(part: Any, path: str, on_mesh: bool) -> Any:
    if isinstance(part, nnx.Variable):
        return _Weight(path.removeprefix("."), part.get_raw_value(), on_mesh)
    if not isinstance(part, nnx.Module):
        return part
    names = [name for name in vars(part) if not name.startswith("_pytree") and name != "hook_blocks"]
    return _Outline(
        type(part), {name: _outline(vars(part)[name], f"{path}.{name}", on_mesh) for name in names}
    )


def _compare(loaded: _Outline, module: Any, path: str, found: list[tuple[_Weight, nnx.Variable]]) -> None:
    if type(module) is not loaded.kind:
        raise _refusal(path, f"was a {loaded.kind.__name__}, and is {_described(module)}")
    attributes = vars(module)
    if isinstance(module, nnx.List) and len(module) != (count := loaded.attributes["_length"]):
        raise _refusal(path, f"had {count} entries, and has {len(module)}")
    for name, before in loaded.attributes.items():
        if (now := attributes.get(name, _ABSENT)) is before:
            continue
        if isinstance(before, _Outline):
            _compare(before, now, f"{path}.{name}", found)
        elif isinstance(before, _Weight):
            if not isinstance(now, nnx.Variable):
                raise _refusal(f"{path}.{name}", f"was an nnx.Variable, and is {_described(now)}")
            if (value := now.get_raw_value()) is not before.seen() or value is None:
                before.require_fitting(value)
                found.append((before, now))
        elif isinstance(now, nnx.Variable | nnx.Module | jax.Array | np.ndarray) or now != before:
            raise _refusal(f"{path}.{name}", "is gone" if now is _ABSENT else "has another value")
    for name in attributes.keys() - loaded.attributes.keys():
        if callable(getattr(loaded.kind, name, None)):
            raise _refusal(f"{path}.{name}", "is another function")


def _described(part: Any) -> str:
    return "gone" if part is _ABSENT else "None" if part is None else f"a {type(part).__name__}"


def _refusal(path: str, change: str) -> ConfigError:
    return ConfigError(
        f"the model's structure has changed since it was loaded: model{path} {change}. The engine takes only "
        "new values of weights; undo the change, call llm.model(ids), or load a checkpoint that has it"
    )


def _reference(value: Any) -> Any:
    """Returns a weak reference, so that replaced weights are freed. A NumPy array never counts as seen."""
    if isinstance(value, np.ndarray):
        return lambda: _ABSENT
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
