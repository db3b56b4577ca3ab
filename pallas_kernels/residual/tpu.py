"""A TPU uses the `xla` norms: they are a few passes over each row, which XLA fuses."""

from typing import Any

from jaxtyping import Array

from pallas_kernels.loops import dynamic_loop
from pallas_kernels.residual import xla


def norm(interpret: bool, *arrays: Any, **options: Any) -> Array:
    return xla.norm(dynamic_loop, *arrays, **options)


def mix_norm(interpret: bool, *arrays: Any, eps: float) -> Array:
    return xla.mix_norm(dynamic_loop, *arrays, eps=eps)
