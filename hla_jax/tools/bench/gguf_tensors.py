"""Weights as GGUF stores them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hla_jax.errors import ConfigError
from hla_jax.layers.weights import Weight, operand
from pallas_kernels.matmul.formats import quantized

_BLOCK = 32  # values that share a scale, in each type that is written


class GgufTensor(NamedTuple):
    array: np.ndarray
    """Floats, or each row's bytes."""
    kind: str | None = None
    """The GGML type of the bytes."""

    def changed(self, rearrange: Callable[[np.ndarray], np.ndarray]) -> "GgufTensor":
        return GgufTensor(rearrange(self.array), self.kind)


def floats(weight: Weight) -> np.ndarray:
    held = quantized(values := operand(weight))
    return np.asarray(held.unpack() if held else values, np.float32)


def as_stored(weight: Weight) -> GgufTensor:
    """Keeps a matrix's precision and codes. Only the scales of integers are rounded, to float16."""
    values = operand(weight)
    if not (held := quantized(values)):
        is_bfloat16 = values.ndim > 1 and values.dtype.name == "bfloat16"
        return (
            GgufTensor(np.asarray(values).view(np.uint8), "BF16")
            if is_bfloat16
            else GgufTensor(floats(weight))
        )
    kind = {"mxfp4": "MXFP4", "int4": "Q4_0", "int8": "Q8_0"}.get(held.name)
    if not kind or getattr(held, "zero", None) is not None or held.block[1] % _BLOCK:
        raise ConfigError(f"GGUF has no type for {held.name} in groups of {held.block[1]}")
    scales: Any = np.repeat(np.asarray(held.scale), held.block[1] // _BLOCK, axis=-1)[..., None]
    codes = np.asarray(held.packed).view(np.uint8).reshape(*scales.shape[:-1], -1)
    if kind != "Q8_0":  # a byte pairs value i with value i + 16
        nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], _BLOCK)
        codes = nibbles[..., :16] | nibbles[..., 16:] << 4
    scales = scales if kind == "MXFP4" else scales.astype(np.float16).view(np.uint8)
    return GgufTensor(np.concatenate([scales, codes], axis=-1).reshape(*held.shape[:-1], -1), kind)
