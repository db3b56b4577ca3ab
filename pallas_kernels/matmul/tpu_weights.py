"""How the TPU kernel loads a block of weights in each format, and multiplies a tile of rows by it."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from pallas_kernels.matmul.encodings import ENCODINGS, LARGEST_E4M3, exact_terms, row_scales, zero_points
from pallas_kernels.matmul.formats import Weight, quantized
from pallas_kernels.tpu import LANES
from pallas_kernels.tpu.launch import Blocked, dot

_SUBLANES = 8


class Reader:
    """Reads a stack of dense weights. Subclasses read packed ones."""

    def __init__(self, stack: Any) -> None:
        self.stack = stack

    @property
    def supported(self) -> bool:
        return True

    def blocks(self, groups: Int[Array, " tiles"], columns: int) -> list[Blocked]:
        """Returns the weight's blocks of `columns` outputs for each tile. Scales have the outputs last."""
        return [_by_outputs(self.stack, columns)]

    def factor(self, x: Array) -> Array:
        """Arranges the activations as `[tiles, parts, rows, inputs]`."""
        return x[:, None]

    def product(self, x: Any, values: Any, *scales: Any) -> Array:
        """Multiplies inside a kernel, from references to the blocks of `factor` and `blocks`."""
        return dot(x[0], values[...], transposed=True)


class _PackedReader(Reader):
    """Reads packed codes. Each nibble of a byte gets a product of its own, with the matching inputs."""

    def __init__(self, stack: Any) -> None:
        self.stack, self.encoding = stack, ENCODINGS[stack.name]
        self.parts = 8 // self.encoding.bits
        self.group = stack.block[1] // self.parts  # bytes that share a scale

    def blocks(self, groups: Array, columns: int) -> list[Blocked]:
        stack = self.stack
        codes = _by_outputs(stack.packed, columns)
        if stack.block[0] > 1:  # repeated for each output, but only of the matrices in use
            scale = stack.scale[groups].swapaxes(1, 2)[..., jnp.arange(stack.shape[1]) // stack.block[0]]
            return [codes, Blocked(scale, (None, scale.shape[1], columns), lambda n, t, _: (t, 0, n))]
        scales = (part for part in (stack.scale, zero_points(stack), row_scales(stack)) if part is not None)
        return [codes, *(_outputs_last(part, columns) for part in scales)]

    def factor(self, x: Array) -> Array:
        return jnp.stack([x[..., part :: self.parts] for part in range(self.parts)], axis=1)

    def _codes(self, packed: Array, part: int) -> Array:
        bits, exponent_bits = self.encoding.bits, self.encoding.exponent_bits
        if not exponent_bits:
            return self.encoding.integers(packed, part)
        return _minifloats(packed >> bits * part, exponent_bits, bits - exponent_bits - 1)

    def _zeros(self, scales: tuple[Any, ...]) -> Array | None:
        """Loads the zero points, which follow the scales, as [groups, outputs]."""
        return None if zero_points(self.stack) is None else scales[1][...].astype(jnp.int32).astype("float32")


class _ProductScaler(_PackedReader):
    """Multiplies by each group's bare codes, which are exact in BF16, and scales the product in float32."""

    def product(self, x: Any, values: Any, *scales: Any) -> Array:
        scale, zero = scales[0][...].astype(jnp.float32), self._zeros(scales)
        zero = None if zero is None else zero.T
        total = jnp.zeros((x.shape[1], values.shape[0]), jnp.float32)
        for n, start in enumerate(range(0, values.shape[1], self.group)):
            inputs = slice(start, min(start + self.group, values.shape[1]))
            packed = values[:, inputs].astype(jnp.int32)
            for part in range(self.parts):
                codes = self._codes(packed, part)
                codes = codes if zero is None else codes - zero[:, n : n + 1]
                total += dot(x[part, :, inputs], codes.astype(x.dtype), transposed=True) * scale[n : n + 1]
        return total


class _CodeScaler(_PackedReader):
    """Scales the codes of short groups before the product.

    It transposes them first, since a TPU can repeat a scale over sublanes but not over part of the lanes.
    """

    @property
    def supported(self) -> bool:
        group = self.stack.block[1]
        return group % (_SUBLANES * self.parts) == 0 and self.stack.shape[-1] % group == 0

    def product(self, x: Any, values: Any, *scales: Any) -> Array:
        packed, zero = values[...].astype(jnp.int32).T, self._zeros(scales)
        scale = self._for_each_byte(self._decoded(scales[0][...]))
        zero = None if zero is None else self._for_each_byte(zero)
        total = jnp.zeros((x.shape[1], values.shape[0]), jnp.float32)
        for part in range(self.parts):
            codes = self._codes(packed, part) if zero is None else self._codes(packed, part) - zero
            for term in exact_terms(codes * scale, self.stack.scale.dtype, x.dtype):
                total += dot(x[part], term)
        return total if row_scales(self.stack) is None else total * scales[-1][...]

    def _decoded(self, scale: Array) -> Array:
        if not self.encoding.scale_exponent_bits:
            return scale.astype(jnp.float32)
        codes = scale.astype(jnp.int32)
        if self.encoding.scale_exponent_bits == 8:
            return jnp.where(codes == 255, jnp.nan, lax.bitcast_convert_type(codes << 23, jnp.float32))
        scale = _minifloats(codes, 4, 3)
        return jnp.where(jnp.abs(scale) > LARGEST_E4M3, jnp.nan, scale)

    def _for_each_byte(self, of_groups: Array) -> Array:
        groups, outputs = of_groups.shape
        return jnp.broadcast_to(of_groups[:, None], (groups, self.group, outputs)).reshape(-1, outputs)


def reader_of(stack: Weight) -> Reader:
    if not (held := quantized(stack)):
        return Reader(stack)
    encoding, group = ENCODINGS[held.name], held.block[1]
    in_whole_lanes = group * encoding.bits % (8 * LANES) == 0 or group >= held.shape[-1]
    return (_ProductScaler if in_whole_lanes and not encoding.scale_exponent_bits else _CodeScaler)(stack)


def _by_outputs(values: Array, columns: int) -> Blocked:
    return Blocked(values, (None, columns, values.shape[2]), lambda n, t, group: (group[t], n, 0))


def _outputs_last(scale: Array, columns: int) -> Blocked:
    return Blocked(
        scale.swapaxes(1, 2), (None, scale.shape[2], columns), lambda n, t, group: (group[t], 0, n)
    )


def _minifloats(codes: Array, exponent_bits: int, fraction_bits: int) -> Array:
    """Decodes the float in each code's low bits. A TPU has no subnormals, so those go through integers."""
    bits, bias = exponent_bits + fraction_bits, 2 ** (exponent_bits - 1) - 1
    level = codes & (1 << bits) - 1
    normal_bits = level + (127 - bias << fraction_bits) << 23 - fraction_bits
    normal = lax.bitcast_convert_type(normal_bits, jnp.float32)
    small = level.astype(jnp.float32) * 2.0 ** (1 - bias - fraction_bits)
    magnitude = jnp.where(level < 1 << fraction_bits, small, normal)
    return jnp.where(codes & 1 << bits != 0, -magnitude, magnitude)
