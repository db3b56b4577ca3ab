"""How the TPU kernel loads a block of weights in each format, and multiplies a tile of rows by it."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from pallas_kernels.matmul.formats import MXFP4_GROUP, Weight, format_name
from pallas_kernels.tpu import LANES
from pallas_kernels.tpu.launch import Blocked, dot, iota


class Reader:
    """Reads a stack of dense weights. Subclasses read packed ones."""

    supported = True

    def __init__(self, stack: Any) -> None:
        self.stack = stack

    def blocks(self, groups: Int[Array, " tiles"], columns: int) -> list[Blocked]:
        """Returns the weight's blocks of `columns` outputs for each tile. Scales have the outputs last."""
        return [_by_outputs(self.stack, columns)]

    def factor(self, x: Array) -> Array:
        """Arranges the activations as `[tiles, parts, rows, inputs]`."""
        return x[:, None]

    def product(self, x: Any, values: Any, scale: Any = None) -> Array:
        """Multiplies inside a kernel, from references to the blocks of `factor` and `blocks`."""
        return dot(x[0], values[...], transposed=True)


class _Mxfp4Reader(Reader):
    def blocks(self, groups: Array, columns: int) -> list[Blocked]:
        scale = self.stack.scale.swapaxes(1, 2)
        scales = Blocked(scale, (None, scale.shape[1], columns), lambda n, t, group: (group[t], 0, n))
        return [_by_outputs(self.stack.packed, columns), scales]

    def factor(self, x: Array) -> Array:
        return jnp.stack([x[..., ::2], x[..., 1::2]], axis=1)  # low nibbles multiply the even columns

    def product(self, x: Any, values: Any, scale: Any = None) -> Array:
        codes, powers = values[...].astype(jnp.int32), _power_of_each_byte(scale[...])
        nibbles = ((_minifloats(codes >> 4 * n, 2, 1) * powers).astype(x.dtype) for n in range(2))
        low, high = (dot(x[n], nibble, transposed=True) for n, nibble in enumerate(nibbles))
        return low + high


class _Fp8Reader(Reader):
    def __init__(self, stack: Any) -> None:
        self.stack, self.supported = stack, stack.block[1] % LANES == 0

    def blocks(self, groups: Array, columns: int) -> list[Blocked]:
        stack = self.stack
        scale = stack.scale[groups].swapaxes(1, 2)[..., jnp.arange(stack.shape[1]) // stack.block[0]]
        scales = Blocked(scale, (None, scale.shape[1], columns), lambda n, t, _: (t, 0, n))
        return [_by_outputs(stack.packed, columns), scales]

    def product(self, x: Any, values: Any, scale: Any = None) -> Array:
        total, side = jnp.zeros((x.shape[1], values.shape[0]), jnp.float32), self.stack.block[1]
        for n, start in enumerate(range(0, values.shape[1], side)):
            inputs = slice(start, min(start + side, values.shape[1]))
            block = _minifloats(values[:, inputs].astype(jnp.int32), 4, 3).astype(x.dtype)
            # Scaled after the product, since a scaled code is not exact in BF16.
            total += dot(x[0, :, inputs], block, transposed=True) * scale[n : n + 1]
        return total


def reader_of(stack: Weight) -> Reader:
    return {"dense": Reader, "mxfp4": _Mxfp4Reader, "fp8": _Fp8Reader}[format_name(stack)](stack)


def _by_outputs(values: Array, columns: int) -> Blocked:
    return Blocked(values, (None, columns, values.shape[2]), lambda n, t, group: (group[t], n, 0))


def _power_of_each_byte(exponents: Array) -> Array:
    """Expands E8M0 scales to [outputs, bytes] with a matmul, which is exact for powers of two."""
    exponents, shared = exponents.astype(jnp.int32), MXFP4_GROUP // 2
    powers = jnp.where(exponents == 255, jnp.nan, lax.bitcast_convert_type(exponents << 23, jnp.float32))
    shape = len(exponents), len(exponents) * shared
    owns = jnp.where(iota(shape, 1) >> shared.bit_length() - 1 == iota(shape, 0), 1.0, 0.0)
    return dot(powers.T.astype(jnp.bfloat16), owns.astype(jnp.bfloat16))


def _minifloats(codes: Array, exponent_bits: int, fraction_bits: int) -> Array:
    """Decodes the float in each code's low bits. A TPU has no subnormals, so those go through integers."""
    bits, bias = exponent_bits + fraction_bits, 2 ** (exponent_bits - 1) - 1
    level = codes & (1 << bits) - 1
    normal_bits = level + (127 - bias << fraction_bits) << 23 - fraction_bits
    normal = lax.bitcast_convert_type(normal_bits, jnp.float32)
    small = level.astype(jnp.float32) * 2.0 ** (1 - bias - fraction_bits)
    magnitude = jnp.where(level < 1 << fraction_bits, small, normal)
    return jnp.where(codes & 1 << bits != 0, -magnitude, magnitude)
