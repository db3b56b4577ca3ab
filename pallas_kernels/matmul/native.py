"""Calls into native.cc and bulk.cc."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from pallas_kernels.cpu.library import Dot, Library, as_stored, floats, stored_like, used_rows
from pallas_kernels.matmul.activation import Activation
from pallas_kernels.matmul.formats import Weight, format_name, quantized
from pallas_kernels.matmul.int8_inputs import rounds_inputs

WAVE_VALUES = 1 << 21  # an MLP's hidden activations that are held at once
BLOCK_ROWS = 264  # the most rows in one block of a kernel
_LEAST_GROUP = 16  # BF16 and INT8 arithmetic need groups that are multiples of this, or whole rows
LEAST_BULK_ROWS = 256
# In the order of `Format` in weights.h.
_FORMATS = "float32", "bfloat16", "mxfp4", "fp8", "mxfp8", "nvfp4", "int4", "int8"


def _dot(library: Library, weight: Any, x_dtype: DTypeLike) -> Dot:
    """Chooses the instruction for a weight's products. With each, the product of two operands is exact."""
    if (held := quantized(weight)) and held.block[1] % _LEAST_GROUP and held.block[1] != held.shape[-1]:
        return Dot.FLOAT32
    if rounds_inputs(weight):
        return library.instructions.int8
    has_bfloat16_codes = bool(held) or weight.dtype == jnp.bfloat16  # every format's codes are exact in BF16
    return library.instructions.bfloat16 if has_bfloat16_codes and x_dtype == jnp.bfloat16 else Dot.FLOAT32


def _call(
    library: Library,
    kernel: str,
    results: Any,
    arrays: Sequence[Array],
    weights: Sequence[Any],
    **options: Any,
) -> Any:
    """Calls a kernel whose first array is `x`. Each weight adds three arrays and a `Description`."""
    (x,), nothing = as_stored(arrays[0]), jnp.zeros(0, jnp.uint8)
    buffers, descriptions = list[Array](), list[int]()
    for weight in weights:
        if held := quantized(weight):
            third = getattr(held, "row_scale", getattr(held, "zero", None))
            buffers += held.packed, held.scale, nothing if third is None else third
            descriptions += _FORMATS.index(format_name(held)), *held.block
        else:
            buffers += (values := as_stored(weight)[0]), nothing, nothing
            descriptions += _FORMATS.index(values.dtype.name), 1, 1
        descriptions += rounds_inputs(weight), _dot(library, weight, x.dtype)
    return library.call(kernel, results, x, *arrays[1:], *buffers, weights=tuple(descriptions), **options)


def _products(
    library: Library, x: Array, weights: Sequence[Weight], boundaries: Array, dtypes: Sequence[DTypeLike]
) -> tuple[Array, ...]:
    results = [stored_like(t, *x.shape[:-1], w.shape[-2]) for w, t in zip(weights, dtypes, strict=True)]
    return tuple(_call(library, "matmul", results, (x, boundaries), weights))


def grouped_matmul(library: Library, x: Array, weights: Weight, boundaries: Array) -> Array:
    return _products(library, x, [weights], boundaries, [jnp.float32])[0]


def suits_bulk(x: Array, weight: Weight) -> bool:
    """Whether `bulk_product` takes a product and its derivatives."""
    return x.ndim == 2 and len(x) >= LEAST_BULK_ROWS and not quantized(weight)


def bulk_product(
    library: Library,
    left: Array,
    right: Array,
    rows: Array,
    transposed: tuple[bool, bool] = (False, False),
    dtype: Any = jnp.float32,
) -> Array:
    """Multiplies two matrices in float32. Only `rows` rows of `left` are in use, before it is transposed."""
    result = stored_like(dtype, left.shape[transposed[0]], right.shape[not transposed[1]])
    sides: dict[str, Any] = {"left_transposed": transposed[0], "right_transposed": transposed[1]}
    return library.call("bulk_product", result, *as_stored(left, right), rows[None], **sides)


def matmul(
    library: Library, x: Array, weight: Any, rows: Array, dtype: Any = jnp.float32, training: bool = False
) -> Array:
    if training and suits_bulk(x, weight) and _dot(library, weight, x.dtype) == Dot.FLOAT32:
        return bulk_product(library, x, weight, rows, (False, True), dtype)
    return _products(library, x, [weight], used_rows(rows), [dtype])[0]


def matmuls(
    library: Library, x: Array, weights: Sequence[Weight], rows: Array, dtype: Sequence[DTypeLike]
) -> tuple[Array, ...]:
    return _products(library, x, weights, used_rows(rows), dtype)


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
    out, _ = _call(
        library,
        kernel,
        (floats(len(x), outputs), floats(wave, hidden)),
        (x, used_rows(rows), *routing),
        weights,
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
