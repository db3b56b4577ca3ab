"""Rounds a matrix of floats to the nearest codes of INT8, INT4 or MXFP4, without calibration data."""

from collections.abc import Callable

import numpy as np
from jax.typing import DTypeLike

import pallas_kernels as pk
from hla_jax.families.quantised.values import E2M1, pack_int4, two_to_a_byte
from hla_jax.layers.quantised import Encoding

_LEVELS = E2M1[:8]
_MIDPOINTS = (_LEVELS[1:] + _LEVELS[:-1]) / 2
# With 16 levels for a whole row, it pays to clip its few largest values.
_CLIPPING = 1.0, 0.8, 0.65, 0.5

Rounded = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Packed codes `[rows, bytes]`, scales `[rows, groups]`, and the values `[rows, groups, group]` of both."""


def round_rows(encoding: Encoding, values: np.ndarray, scale_dtype: DTypeLike) -> Rounded:
    """Rounds finite float32 rows. Scales are rounded to `scale_dtype` first, so that the codes suit them."""
    groups = values.reshape(len(values), -1, encoding.block[1] or values.shape[1])
    return _ROUNDERS[encoding.kind](groups, scale_dtype, encoding.block[1] is None)


def _to_int8(groups: np.ndarray, scale_dtype: DTypeLike, by_row: bool) -> Rounded:
    scale = _stored(np.abs(groups).max(axis=-1) / 127, scale_dtype)
    codes, values = _nearest(groups, scale, -127, 127)
    return codes.astype(np.int8).reshape(len(groups), -1), scale, values


def _to_int4(groups: np.ndarray, scale_dtype: DTypeLike, by_row: bool) -> Rounded:
    # The smallest scale with which every value is within half a step of a code.
    needed = np.maximum(groups.max(axis=-1) / 7.5, groups.min(axis=-1) / -8.5)
    if by_row:
        tried = (_nearest(groups, _stored(needed * share, scale_dtype), -8, 7)[1] for share in _CLIPPING)
        errors = [np.square(values - groups).sum(axis=-1) for values in tried]
        needed = needed * np.array(_CLIPPING, np.float32)[np.argmin(errors, axis=0)]
    codes, values = _nearest(groups, scale := _stored(needed, scale_dtype), -8, 7)
    return pack_int4(codes.astype(np.int8).reshape(len(groups), -1)), scale, values


def _to_mxfp4(groups: np.ndarray, scale_dtype: DTypeLike, by_row: bool) -> Rounded:
    # A value of up to 7 scales is within half a step of the largest code, 6.
    exponents = np.frexp((sizes := np.abs(groups)).max(axis=-1) / 7)[1].clip(-126, 125)
    scale = np.ldexp(np.float32(1), exponents)[..., None]
    sizes /= scale
    codes = np.signbit(groups).view(np.uint8) << 3
    for midpoint in _MIDPOINTS:
        codes += sizes > midpoint
    return (
        two_to_a_byte(codes.reshape(len(groups), -1)),
        (exponents + 127).astype(np.uint8),
        E2M1[codes] * scale,
    )


def _stored(scale: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    return np.maximum(scale, np.finfo(np.float32).tiny).astype(dtype)  # a group of zeros needs a scale too


def _nearest(
    groups: np.ndarray, scale: np.ndarray, lowest: int, highest: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the codes, as floats, and their values."""
    step = scale.astype(np.float32)[..., None]
    codes = np.rint(groups / step).clip(lowest, highest)
    return codes, codes * step


_ROUNDERS: dict[type, Callable[[np.ndarray, DTypeLike, bool], Rounded]] = {
    pk.Int8: _to_int8,
    pk.Int4: _to_int4,
    pk.Mxfp4: _to_mxfp4,
}
