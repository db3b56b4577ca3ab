"""Rules for arithmetic and logic."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

POWERS = np.array([0, *2.0 ** np.arange(-126, 128), np.inf], np.float32)
"""What each value of a float32's exponent field stands for. Subnormal numbers count as zero."""

# erfc(x) = t exp(P(t) - x^2) with t = 1 / (1 + x / 2), to 1.2e-7 of its value: Numerical Recipes' fit.
_ERFC = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _minimum(x: Array, y: Array) -> Array:
    return -jnp.maximum(-x, -y) if _is_float(x) else jnp.where(x < y, x, y)  # NaN must spread


def _sign(x: Array) -> Array:
    return jnp.where(x > 0, 1, jnp.where(x < 0, -jnp.ones_like(x), x))


def _remainder(x: Array, y: Array) -> Array:
    return NotImplemented if _is_float(x) else x - lax.div(x, y) * y


def _integer_power(x: Array, *, y: int) -> Array:
    product = functools.reduce(operator.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / product if y < 0 else product


def _logical(rule: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, *others, **options: rule(x, *others, **options) if x.dtype == bool else NotImplemented


def _in_float32(rule: Callable[[Array], Array]) -> Callable[..., Array]:
    def widened(x: Array, **_: Any) -> Array:
        return NotImplemented if x.dtype.itemsize > 4 else rule(x.astype(jnp.float32)).astype(x.dtype)

    return widened


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    return functools.reduce(
        lambda total, c: total * x + c, coefficients[-2::-1], jnp.float32(coefficients[-1])
    )


def _log1p_series(x: Array) -> Array:
    """For x from -1/2 to 1."""
    ratio = x / (2 + x)
    return ratio * _polynomial([2 / n for n in range(1, 17, 2)], ratio * ratio)


def _log1p(x: Array) -> Array:
    """Far from 0, a high root gives a guess, and the series gives the logarithm of what is left."""
    near = (x >= -0.5) & (x <= 1)
    root = (1 + x) ** (1 / 1024)
    guess = jnp.where(near, 0, 512 * (root - 1 / root))
    half = jnp.exp(-guess / 2)  # its square may underflow
    rest = _log1p_series(jnp.where(near, x, (1 + x) * half * half - 1))
    return jnp.where(jnp.isfinite(guess), guess + rest, guess)


def _erfc(x: Array) -> Array:
    t = 1 / (1 + jnp.abs(x) / 2)
    tail = t * jnp.exp(_polynomial(_ERFC, t) - x * x)
    return jnp.where(x < 0, 2 - tail, tail)


def _bitcast(bits: Array, *, new_dtype: Any) -> Array:
    """Only for reading a pool that holds BF16 as its bits."""
    if (bits.dtype, new_dtype) != (jnp.uint16, jnp.bfloat16):
        return NotImplemented
    bits = bits.astype(jnp.int32)
    field, fraction = lax.rem(lax.div(bits, 128), 256), lax.rem(bits, 128)
    size = jnp.where(
        (field == 255) & (fraction > 0), jnp.nan, jnp.asarray(POWERS)[field] * (1 + fraction / 128)
    )
    return jnp.where(bits < 1 << 15, size, -size).astype(new_dtype)


RULES: dict[str, Callable[..., Any]] = {
    "abs": lambda x: jnp.maximum(x, -x),
    "bitcast_convert_type": _bitcast,
    "copy": lambda x: x,
    "erfc": _in_float32(_erfc),
    "integer_pow": _integer_power,
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "log1p": _in_float32(_log1p),
    "logistic": _in_float32(lambda x: 1 / (1 + jnp.exp(-x))),
    "min": _minimum,
    "not": _logical(lambda x: x == np.False_),
    "optimization_barrier": lambda *operands: operands,
    "or": _logical(lambda x, y: jnp.where(x, True, y)),
    "reduce_and": _logical(lambda x, axes, **_: jnp.sum(~x, axes, jnp.int32) == 0),
    "reduce_or": _logical(lambda x, axes, **_: jnp.sum(x, axes, jnp.int32) > 0),
    "rem": _remainder,
    "sign": _sign,
    "square": lambda x: x * x,
}
