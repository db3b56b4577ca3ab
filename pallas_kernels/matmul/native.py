"""Calls into native.cc."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.cpu.library import Library, as_stored, floats, used_rows
from pallas_kernels.matmul.activation import Activation
from pallas_kernels.matmul.formats import Weight, quantized, unpacked

WAVE_VALUES = 1 << 22  # an MLP's hidden activations that are held at once
BLOCK_ROWS = 128  # rows in one block of the kernel
_FORMATS = "float32", "bfloat16", "mxfp4", "fp8"  # in the order of `Format` in weights.h


def _ffi_operands(*weights: Any) -> tuple[list[Array], tuple[int, ...]]:
    """Returns each weight's values and scales, and for each its format and block shape."""
    arrays, formats = list[Array](), list[int]()
    for weight in weights:
        if (held := quantized(weight)) and held.name in _FORMATS:
            arrays += held.packed, held.scale
            formats += _FORMATS.index(held.name), *held.block
        else:
            arrays += (values := as_stored(unpacked(weight))[0]), jnp.zeros(0, jnp.uint8)
            formats += _FORMATS.index(values.dtype.name), 1, 1
    return arrays, tuple(formats)


def grouped_matmul(library: Library, x: Array, weights: Weight, boundaries: Array) -> Array:
    result = floats(*x.shape[:-1], weights.shape[-2])
    by_head = (x[:, None] if x.ndim == 2 else x).astype(jnp.float32)
    arrays, formats = _ffi_operands(weights)
    return library.call("matmul", result, by_head, *arrays, boundaries, formats=formats)


def matmul(library: Library, x: Array, weight: Weight, rows: Array) -> Array:
    return grouped_matmul(library, x, weight, used_rows(rows))


def _mlp(
    library: Library,
    kernel: str,
    x: Array,
    weights: tuple[Weight, ...],
    activation: Activation,
    rows: Array,
    *routing: Array,
) -> Array:
    outputs, hidden = weights[-1].shape[-2:]
    pairs = routing[0].size if routing else len(x)
    wave = min(pairs, BLOCK_ROWS * max(1, WAVE_VALUES // hidden // BLOCK_ROWS))
    arrays, formats = _ffi_operands(*weights)
    out, _ = library.call(
        kernel,
        (floats(len(x), outputs), floats(wave, hidden)),
        x.astype(jnp.float32),
        *arrays,
        used_rows(rows),
        *routing,
        formats=formats,
        gate_cap=float(activation.gate_cap or 0),
        up_cap=float(activation.up_cap or 0),
        limit=float(activation.limit or 0),
    )
    return out


def gated_mlp(
    library: Library, x: Array, gate: Weight, up: Weight, down: Weight, rows: Array, *, activation: Activation
) -> Array:
    return _mlp(library, "mlp", x, (gate, up, down), activation, rows)


def routed_mlp(
    library: Library,
    x: Array,
    gate: Weight,
    up: Weight,
    down: Weight,
    experts: Array,
    shares: Array,
    rows: Array,
    *,
    activation: Activation,
) -> Array:
    return _mlp(library, "experts", x, (gate, up, down), activation, rows, experts, shares)
