"""Arithmetic that gives a token the same bits, whatever the number of tokens in its step."""

import functools
import operator

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.arithmetic import rounded


def narrow_sigmoid(x: Array) -> Array:
    """Computes a sigmoid on whole SIMD vectors, since XLA's code for a few values rounds differently."""
    padded = jax.lax.optimization_barrier(jnp.pad(x.ravel(), (0, -x.size % 64)))
    return jax.lax.optimization_barrier(jax.nn.sigmoid(padded))[: x.size].reshape(x.shape)


def ordered_sum(x: Array, axis: int) -> Array:
    """Sums in a fixed order and keeps the axis. XLA's own order depends on the number of tokens."""
    return functools.reduce(operator.add, jnp.split(rounded(x), x.shape[axis], axis))
