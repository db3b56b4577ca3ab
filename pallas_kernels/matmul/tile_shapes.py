"""The largest matmul tiles, with their warps and pipeline stages on a GPU."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_kernels.matmul.formats import Weight, format_name, needs_widening
from pallas_kernels.tiles.targets import Target


class Tiling(NamedTuple):
    columns: int  # output columns, summed over the weights that are read together
    inputs: int  # input channels per reduction step
    warps: int
    stages: int
    transposed: bool
    """Whether the accumulator is [outputs, rows]. Otherwise Ascend's vector unit would transpose every MXFP4
    tile, and a GPU's tensor cores take only their left factor from the registers in which it was unpacked."""
    min_columns: int = 32  # how far a tile narrows when there are too few tiles for the cores


# For BF16 on a GPU, by format and by the most rows in a tile. Few rows need many bytes in flight.
_GPU = {
    ("dense", 16): Tiling(64, 256, 4, 3, False),
    ("dense", 64): Tiling(128, 64, 4, 4, False),
    ("dense", 128): Tiling(256, 64, 8, 4, False),
    ("mxfp4", 16): Tiling(128, 256, 4, 3, True, 64),
    ("mxfp4", 64): Tiling(128, 128, 4, 3, True, 64),
    ("mxfp4", 128): Tiling(128, 64, 4, 4, True, 64),
    ("fp8", 16): Tiling(128, 128, 4, 4, True),
    ("fp8", 64): Tiling(128, 128, 4, 3, True, 64),
    ("fp8", 128): Tiling(128, 128, 8, 3, True, 64),
}
_ALWAYS_TRANSPOSED = ("mxfp4",)


def tiling_for(target: Target, weight: Weight, dtype: Any, rows: int, parts: int) -> Tiling:
    """Chooses a tiling for operands of `dtype`, tiles of `rows` rows, and `parts` values per packed word."""
    if target.chip == "gpu" and dtype == jnp.bfloat16:
        return _GPU[format_name(weight), 16 if rows <= 16 else max(rows, 64)]
    words = target.product_bytes // jnp.dtype(dtype).itemsize
    if needs_widening(weight, dtype):
        words = min(words, 128)
    return Tiling(target.product_columns, words * parts, 8, 3, format_name(weight) in _ALWAYS_TRANSPOSED)
