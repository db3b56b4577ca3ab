"""The default optimiser, and a description of any by which a resumed run can tell it from another."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from hla_jax.errors import ConfigError, brief, is_number, require_above

LearningRate = float | Callable[[Any], Any]
_PROBE_STEPS, _PROBE_SIZE = 8, 2


def default_rate(has_lora: bool) -> float:
    return 2e-4 if has_lora else 2e-5


def adamw(
    learning_rate: LearningRate, weight_decay: float = 0.0, max_grad_norm: float | None = 1.0, **options: Any
) -> Any:
    """Returns optax's AdamW after clipping by the global norm. By default, only matrices decay."""
    if not callable(learning_rate):
        _require_not_negative("learning_rate", learning_rate)
    else:
        _require_schedule(learning_rate)
    _require_not_negative("weight_decay", weight_decay)
    if max_grad_norm is not None:
        require_above("max_grad_norm", max_grad_norm, 0)
    clipping = optax.identity() if max_grad_norm is None else optax.clip_by_global_norm(max_grad_norm)
    options = {"weight_decay": weight_decay, "mask": _matrices} | options
    return optax.chain(clipping, optax.adamw(learning_rate, **options))


def require_optimizer(optimizer: Any) -> None:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise ConfigError(f"optimizer must be one of optax's, such as optax.sgd(0.1), not {brief(optimizer)}")


def described_rate(learning_rate: LearningRate) -> float | str:
    """Returns a constant rate itself, and for a schedule a hash of its values at some steps."""
    if not callable(learning_rate):
        return float(learning_rate)
    return "a schedule " + _digest([learning_rate(np.int32(2**n - 1)) for n in range(24)])


def described_optimizer(optimizer: Any, trained: Any) -> str:
    """Hashes what an optimiser makes of a few steps on tiny arrays, since its settings cannot be read."""
    tiny = jax.tree.map(lambda x: np.ones((_PROBE_SIZE,) * x.ndim, np.float32), trained)

    def step(state: Any, size: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.tree.map(lambda x: size * x, tiny), state, tiny)
        return state, sum(abs(each).sum() for each in jax.tree.leaves(updates))

    sizes = np.geomspace(1e-4, 10, _PROBE_STEPS, dtype=np.float32)
    return _digest(jax.jit(lambda: jax.lax.scan(step, optimizer.init(tiny), sizes)[1])())


def _digest(values: Any) -> str:
    """Keeps four digits of each value, since the last ones differ between machines."""
    return hashlib.sha256(" ".join(f"{float(each):.4g}" for each in values).encode()).hexdigest()[:8]


def _matrices(trained: Any) -> Any:
    """Gains and biases do not decay, though some have an axis of heads."""
    return jax.tree.map_with_path(lambda path, x: x.ndim > 1 and not path[-1].key.endswith("bias"), trained)


def _require_schedule(schedule: Callable[[Any], Any]) -> None:
    try:
        jax.eval_shape(schedule, np.int32(0))
    except TypeError as cause:  # also what JAX raises for Python's `if` or `math` on a tracer
        raise ConfigError(
            "learning_rate must be a function of the step that JAX can trace, such as "
            f"optax.cosine_decay_schedule(1e-3, 100): {str(cause).splitlines()[0]}"
        ) from cause


def _require_not_negative(name: str, value: Any) -> None:
    if not (is_number(value) and value >= 0):
        raise ConfigError(f"{name} must be a number that is not negative, not {brief(value)}")
