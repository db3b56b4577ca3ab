"""Converts, on the host, between the arrays of an `Encoding` and the values that they stand for."""

from collections.abc import Mapping

import ml_dtypes
import numpy as np

import pallas_kernels as pk
from hla_jax.layers.quantised import Encoding
from pallas_kernels.matmul.integer_formats import INT4_OFFSET

Arrays = Mapping[str, np.ndarray]
"""The arrays of a quantised matrix, by their attributes in a `QuantisedWeight`."""

_BYTES = np.arange(256, dtype=np.uint8)
E2M1 = _BYTES[:16].view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_E4M3 = _BYTES.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
_E8M0 = _BYTES.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)


def two_to_a_byte(nibbles: np.ndarray) -> np.ndarray:
    """Packs four-bit codes along the last axis, the low one first."""
    if nibbles.shape[-1] % 2:
        nibbles = np.concatenate([nibbles, np.zeros_like(nibbles[..., :1])], axis=-1)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def pack_int4(codes: np.ndarray) -> np.ndarray:
    return two_to_a_byte((codes + INT4_OFFSET).view(np.uint8))


def unpack_int4(packed: np.ndarray) -> np.ndarray:
    return _nibbles(packed).view(np.int8) - INT4_OFFSET


def decode(encoding: Encoding, arrays: Arrays, inputs: int) -> np.ndarray:
    """Returns rows of `inputs` exact values in float32. The scales must have a row for each row of codes."""
    kind, packed, scale = encoding.kind, arrays["packed"], arrays["scale"]
    if kind in (pk.Int8, pk.Int4):
        values = (packed if kind is pk.Int8 else unpack_int4(packed))[..., :inputs].astype(np.float32)
    else:
        values = _E4M3[packed] if encoding.codes_per_byte == 1 else E2M1[_nibbles(packed)[..., :inputs]]
    if kind is pk.Nvfp4:
        scale = _E4M3[scale] * arrays["row_scale"]
    elif scale.dtype == np.uint8:
        scale = _E8M0[scale]

    def for_each_input(grid: np.ndarray) -> np.ndarray:
        grid, group = grid.astype(np.float32), encoding.block[1]
        return np.repeat(grid, min(group, inputs), axis=-1)[..., :inputs] if group else grid

    if encoding.has_zero:
        values -= for_each_input(arrays["zero"])
    values *= for_each_input(scale)
    return values[..., np.argsort(arrays["order"].reshape(-1))] if encoding.reordered else values


def _nibbles(packed: np.ndarray) -> np.ndarray:
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
