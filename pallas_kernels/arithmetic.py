"""Arithmetic shared by the `reference` and `xla` backends."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def einsum(subscripts: str, *operands: Array) -> Array:
    """Contracts at full precision into float32. Accelerators would otherwise round the operands."""
    return jnp.einsum(
        subscripts, *operands, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32
    )


def rms_normalise(x: Array, gain: Array, eps: float) -> Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * gain.astype(jnp.float32)


def zero_from(rows: Array, x: Array) -> Array:
    """Zeroes `x` from row `rows` on, even where it holds NaN."""
    used = jnp.arange(len(x)) < rows
    return jnp.where(used.reshape(-1, *[1] * (x.ndim - 1)), x, 0)


def rounded(product: Array) -> Array:
    """Keeps XLA from fusing a product into a later sum, which it does only for some numbers of tokens."""
    return jnp.where(jnp.isnan(product), jnp.nan, product)


def narrow_sigmoid(x: Array) -> Array:
    """Computes a sigmoid on whole SIMD vectors, since XLA's code for a few values rounds differently."""
    padded = lax.optimization_barrier(jnp.pad(x.ravel(), (0, -x.size % 64)))
    return lax.optimization_barrier(jax.nn.sigmoid(padded))[: x.size].reshape(x.shape)


def ordered_sum(x: Array, axis: int) -> Array:
    """Sums in a fixed order and keeps the axis. XLA's own order depends on the number of tokens."""
    return functools.reduce(operator.add, jnp.split(rounded(x), x.shape[axis], axis))


def pairwise_sum(x: Array, axis: int) -> Array:
    """As `ordered_sum`, but adds halves, so that a long axis takes few operations."""
    padding = [(0, 0)] * x.ndim
    padding[axis] = 0, (1 << (x.shape[axis] - 1).bit_length()) - x.shape[axis]
    x = jnp.pad(rounded(x), padding)
    while x.shape[axis] > 1:
        x = operator.add(*jnp.split(x, 2, axis))
    return x
