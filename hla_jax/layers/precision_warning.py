"""Warns when a gradient is taken with respect to 16-bit parameters, since training them fails silently."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.custom_derivatives import SymbolicZero

from hla_jax.layers.weights import named_weights


def warn_of_narrow_gradients(module: Any) -> None:
    """Passes traced 16-bit parameters to a function whose derivative warns. It compiles to nothing.

    Being traced is not enough, since `jit` also traces frozen weights.
    """
    if not any(map(_is_narrow_tracer, jax.tree.leaves(module))):
        return
    values = {path: each.get_value() for path, each in named_weights(module) if isinstance(each, nnx.Param)}
    _watched({path: value for path, value in values.items() if _is_narrow_tracer(value)})


def _is_narrow_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value.dtype in (jnp.bfloat16, jnp.float16)


@jax.custom_jvp
def _watched(parameters: dict[str, jax.Array]) -> jax.Array:
    return jnp.zeros(())


def _warn(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    if paths := [path for path, change in tangents[0].items() if not isinstance(change, SymbolicZero)]:
        warnings.warn(
            f"A gradient is taken with respect to {primals[0][paths[0]].dtype} parameters, such as "
            f"{paths[0]}. Most of an optimiser's updates are too small to change them, and are lost. "
            'To train, load with param_dtype="float32", or use hla_jax.finetune.',
            stacklevel=1,
        )
    return jnp.zeros(()), jnp.zeros(())


_watched.defjvp(_warn, symbolic_zeros=True)
