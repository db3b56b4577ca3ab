"""Gradient accumulation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def accumulate(value_and_grad: Callable[[Any], tuple[Any, Any]], microbatches: Any) -> tuple[Any, Any]:
    """Calls a function on each entry of the first axis of `microbatches`, with one's activations at a time.

    Returns its values stacked, and the sum of its gradients. For `batch.split(n)`, that sum is the gradient
    of the whole batch, since a `Batch` weighs its tokens over the whole step.
    """
    first = jax.tree.map(lambda x: x[0], microbatches)
    if len(jax.tree.leaves(microbatches)[0]) == 1:
        values, gradients = value_and_grad(first)
        return jax.tree.map(lambda x: x[None], values), gradients
    traced_once = jax.jit(lambda microbatch: value_and_grad(microbatch), inline=True)

    def add(sums: Any, microbatch: Any) -> tuple[Any, Any]:
        values, gradients = traced_once(microbatch)
        return jax.tree.map(jnp.add, sums, gradients), values

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(traced_once, first)[1])
    sums, values = lax.scan(add, zeros, microbatches)
    return values, sums
