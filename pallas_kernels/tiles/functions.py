"""Float32 functions inside a kernel. A GPU's library spends most of its instructions on subnormal numbers.

So on a GPU these use the approximate instructions, which are within a few ULP, and zero below 1e-38.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import triton
from jaxtyping import Array

from pallas_kernels.tiles.targets import Target

LOG2_E = math.log2(math.e)


def ptx(code: str, x: Array, dtype: Any) -> Array:
    """Runs inline PTX on each 32 bits of `x`. The code reads them from $1, and writes 32 bits to $0."""
    shapes, pack = [jax.ShapeDtypeStruct(x.shape, dtype)], 4 // x.dtype.itemsize
    return triton.elementwise_inline_asm(
        code, args=[x], constraints="=r,r", pack=pack, result_shape_dtypes=shapes
    )[0]


def _instruction(name: str, x: Array) -> Array:
    return ptx(f"{name}.approx.ftz.f32 $0, $1;", x, jnp.float32)


def exp2(target: Target, x: Array) -> Array:
    return _instruction("ex2", x) if target.is_real_gpu else jnp.exp2(x)


def sigmoid(target: Target, x: Array) -> Array:
    return _instruction("rcp", 1 + exp2(target, -LOG2_E * x)) if target.is_real_gpu else jax.nn.sigmoid(x)


def silu(target: Target, x: Array) -> Array:
    return x * sigmoid(target, x)
