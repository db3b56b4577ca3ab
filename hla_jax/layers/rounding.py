"""Arithmetic that gives a token the same bits, whatever the number of tokens in its step."""

import functools
import operator

import jax
import jax.numpy as jnp
from jaxtyping import Array


def rounded(product: Array) -> Array:
    """The same value, before a sum. XLA would fuse the two for some numbers of tokens, and not for others."""
    return jnp.where(jnp.isnan(product), jnp.nan, product)


def narrow_sigmoid(x: Array) -> Array:
    """For a few values per token. On whole vectors, since XLA's code for a shorter one rounds differently."""
    padded = jax.lax.optimization_barrier(jnp.pad(x.ravel(), (0, -x.size % 64)))
    return jax.lax.optimization_barrier(jax.nn.sigmoid(padded))[: x.size].reshape(x.shape)


def ordered_sum(x: Array, axis: int) -> Array:
    """Keeps the axis. Added one by one: XLA orders a reduction differently for each number of tokens."""
    return functools.reduce(operator.add, jnp.split(rounded(x), x.shape[axis], axis))
