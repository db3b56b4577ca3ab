"""Random weights in every stored format, with their values worked out in NumPy float64."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8_CODES = np.array([code for code in range(256) if code % 128 != 127], np.uint8)
INPUT_GROUP = 128


def e4m3(codes):
    exponent, fraction = (codes >> 3 & 15).astype(int), codes & 7
    magnitude = np.where(exponent == 0, fraction / 8 * 2.0**-6, (1 + fraction / 8) * 2.0 ** (exponent - 7))
    return np.where(codes >= 128, -magnitude, magnitude)


def e8m0(codes):
    return 2.0 ** (codes.astype(int) - 127)


def two_to_a_byte(nibbles):
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).astype(np.uint8)


def _for_each_input(of_groups, inputs):
    return np.repeat(of_groups.astype(np.float64), inputs // of_groups.shape[-1], axis=-1)


def dense_weight(rng, *shape, dtype):
    values = (rng.standard_normal(shape).astype(np.float32) * shape[-1] ** -0.5).astype(dtype)
    return values, values.astype(np.float64)


def mxfp4_weight(rng, *shape):
    codes = rng.integers(0, 16, shape, np.uint8)
    scale = rng.integers(119, 123, (*shape[:-1], shape[-1] // 32), np.uint8)
    return pk.Mxfp4(two_to_a_byte(codes), scale), E2M1[codes] * _for_each_input(e8m0(scale), shape[-1])


def nvfp4_weight(rng, *shape):
    codes = rng.integers(0, 16, shape, np.uint8)
    scale = rng.integers(96, 127, (*shape[:-1], shape[-1] // 16), np.uint8)  # from 32 to 448
    row_scale = ((0.5 + rng.random((*shape[:-1], 1))) / (600 * shape[-1] ** 0.5)).astype(np.float32)
    values = E2M1[codes] * _for_each_input(e4m3(scale), shape[-1]) * row_scale
    return pk.Nvfp4(two_to_a_byte(codes), scale, row_scale), values


def fp8_weight(rng, *shape, block=None):
    """Without a `block`, each row has one scale."""
    block = block or (1, shape[-1])
    rows, columns = (np.arange(size) // side for size, side in zip(shape[-2:], block, strict=True))
    codes = rng.choice(FP8_CODES, shape)
    scale = (0.5 + rng.random((*shape[:-2], rows[-1] + 1, columns[-1] + 1))) / (100 * shape[-1] ** 0.5)
    scale = scale.astype(np.float32)
    return pk.Fp8(codes, scale, block), e4m3(codes) * scale[..., rows[:, None], columns]


def mxfp8_weight(rng, *shape):
    codes, usual = rng.choice(FP8_CODES, shape), 127 - round(np.log2(100 * shape[-1] ** 0.5))
    scale = rng.integers(usual - 2, usual + 2, (*shape[:-1], shape[-1] // 32), np.uint8)
    return pk.Mxfp8(codes, scale), e4m3(codes) * _for_each_input(e8m0(scale), shape[-1])


def integer_weight(rng, *shape, bits, group=None, zero=False, scale_dtype=np.float32):
    """Without a `group`, each row has one scale. Codes and zero points take their whole range."""
    half, inputs = 2 ** (bits - 1), shape[-1]
    codes, groups = rng.integers(-half, half, shape), (*shape[:-1], inputs // (group or inputs))
    scale = ((0.5 + rng.random(groups)) / (half * inputs**0.5)).astype(scale_dtype)
    points = rng.integers(-half, half, groups, np.int8) if zero else None
    values = (codes - (_for_each_input(points, inputs) if zero else 0)) * _for_each_input(scale, inputs)
    if bits == 8:
        return pk.Int8(codes.astype(np.int8), scale, points), values
    return pk.Int4(two_to_a_byte(codes + 8), scale, points), values


class Format(NamedTuple):
    draw: Callable
    multiple: int = 1  # of the number of inputs


def _integers(bits, group=None, **options):
    draw = functools.partial(integer_weight, bits=bits, group=group, **options)
    return Format(draw, int(np.lcm(group or 1, 8 // bits)))


FORMATS = {
    "float32": Format(functools.partial(dense_weight, dtype=np.float32)),
    "bfloat16": Format(functools.partial(dense_weight, dtype=jnp.bfloat16)),
    "mxfp4": Format(mxfp4_weight, 32),
    "nvfp4": Format(nvfp4_weight, 16),
    "mxfp8": Format(mxfp8_weight, 32),
    "fp8": Format(functools.partial(fp8_weight, block=(128, 128))),
    "fp8-odd": Format(functools.partial(fp8_weight, block=(5, 12))),
    "fp8-24x48": Format(functools.partial(fp8_weight, block=(24, 48))),
    "fp8-row": Format(fp8_weight),
    "int8-row": _integers(8),
    "int8-row-zero": _integers(8, zero=True, scale_dtype=jnp.bfloat16),
    "int8-32-zero": _integers(8, 32, zero=True),
    "int8-128": _integers(8, 128, scale_dtype=jnp.bfloat16),
    "int8-odd": _integers(8, 12, zero=True),
    "int4-row": _integers(4),
    "int4-16-zero": _integers(4, 16, zero=True),
    "int4-32": _integers(4, 32, scale_dtype=jnp.bfloat16),
    "int4-64": _integers(4, 64),
    "int4-128-zero": _integers(4, 128, zero=True, scale_dtype=jnp.bfloat16),
    "int4-odd": _integers(4, 7, zero=True),  # a byte can hold codes of two groups
}
PACKED_BY_ROWS = [name for name in FORMATS if name.startswith(("nvfp4", "mxfp8", "fp8-row", "int"))]
PACKED_BY_ROWS = [name for name in PACKED_BY_ROWS if not name.endswith("odd")]  # as checkpoints have them


def weight(rng, stored, *shape):
    """A weight in one of `FORMATS`, and its values in float64."""
    return FORMATS[stored].draw(rng, *shape)


def fitting(stored, inputs):
    """Rounds a number of inputs up to one that the format can have."""
    return inputs + -inputs % FORMATS[stored].multiple


def draw_experts(rng, stored, count, inputs, hidden):
    """The stacks of gate, up and down, and then their values."""
    shapes = [(count, hidden, inputs), (count, hidden, inputs), (count, inputs, hidden)]
    return zip(*(weight(rng, stored, *shape) for shape in shapes), strict=True)


def with_int8_inputs(stored_weight):
    return dataclasses.replace(stored_weight, int8_inputs=True)


def _int8_steps(x):
    """For each input, the distance between two neighbouring levels of its group."""
    x = np.abs(np.asarray(x, np.float64))
    largest = np.maximum.reduceat(x, np.arange(0, x.shape[-1], INPUT_GROUP), axis=-1)
    return np.repeat(np.maximum(largest, 1e-30) / 127, INPUT_GROUP, axis=-1)[..., : x.shape[-1]]


def rounded_to_int8(x):
    """What a product with `int8_inputs` multiplies, in float64."""
    step = _int8_steps(x)
    return np.rint(np.asarray(x, np.float64) / step) * step


def clear_of_ties(x, margin=1e-3):
    """Whether each row has no input within `margin` steps of a tie, which float32 may round either way."""
    return (np.abs(np.asarray(x, np.float64) / _int8_steps(x) % 1 - 0.5) > margin).all(axis=-1)


def hidden_in_float64(x, gate, up, caps=(None, None)):
    a, b = x @ gate.T, x @ up.T
    capped = [v if cap is None else cap * np.tanh(v / cap) for v, cap in zip((a, b), caps, strict=True)]
    return capped[0] / (1 + np.exp(-a)) * capped[1]
