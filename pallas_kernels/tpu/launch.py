"""Calls a TPU kernel, on the chip or in Pallas's interpreter."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

VMEM_BYTES = 56 << 20  # v5p and v7 have the least, 64 MiB


class Blocked(NamedTuple):
    """An array or its shape, of which a program gets one block. An axis of `None` is squeezed."""

    array: Any
    block: tuple[int | None, ...]
    index_map: Callable[..., tuple[Any, ...]]  # takes the grid indices, then the prefetched scalars
    as_scalars: bool = False

    @property
    def spec(self) -> pl.BlockSpec:
        return pl.BlockSpec(self.block, self.index_map, memory_space=pltpu.SMEM if self.as_scalars else None)


def whole(array: Any) -> Blocked:
    return Blocked(array, array.shape, lambda *_: (0,) * array.ndim)


def launch(
    interpret: bool,
    kernel: Callable[..., None],
    scalars: Sequence[Array],
    inputs: Sequence[Blocked | Array],
    outputs: Sequence[Blocked],
    scratch: Sequence[Any] = (),
    *,
    name: str,
    grid: tuple[Any, ...],
    products: float,
    traffic: float,
    exponentials: float = 0,
    aliases: Mapping[int, int] | None = None,
) -> list[Array]:
    """Calls `kernel(*scalars, *inputs, *outputs, *scratch)`. An input that is not `Blocked` stays in HBM.

    `products` and `traffic` are upper bounds on multiply-adds and bytes. The grid's last axis has a dynamic
    size, and runs in order on one core. `aliases` maps inputs to the outputs that overwrite them.
    """
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    semantics = [pltpu.PARALLEL] * (len(grid) - 1) + [pltpu.ARBITRARY]
    call = pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(out.array.shape, out.array.dtype) for out in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=grid,
            in_specs=[each.spec if isinstance(each, Blocked) else in_hbm for each in inputs],
            out_specs=[out.spec for out in outputs],
            scratch_shapes=list(scratch),
        ),
        input_output_aliases={len(scalars) + source: alias for source, alias in (aliases or {}).items()},
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics, vmem_limit_bytes=VMEM_BYTES),
        cost_estimate=pl.CostEstimate(
            flops=int(2 * products), transcendentals=int(exponentials), bytes_accessed=int(traffic)
        ),
        name=name,
        interpret=interpret,
    )
    return list(call(*scalars, *(each.array if isinstance(each, Blocked) else each for each in inputs)))


def size_of(*arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def factor_dtype(*arrays: Any) -> Any:
    return jnp.bfloat16 if all(array.dtype == jnp.bfloat16 for array in arrays) else jnp.float32


def dot(a: Array, b: Array, *, transposed: bool = False) -> Array:
    """Multiplies inside a kernel, in float32. By default the MXU would round float32 operands to BF16."""
    axes = ((1,), (1 if transposed else 0,)), ((), ())

    def narrow(a: Array, b: Array) -> Array:
        return lax.dot_general(a, b, axes, lax.Precision.DEFAULT, jnp.float32)

    def wide(a: Array, b: Array) -> Array:
        return lax.dot_general(a.astype(jnp.float32), b.astype(jnp.float32), axes, lax.Precision.HIGHEST)

    if factor_dtype(a, b) == jnp.float32:
        return wide(a, b)
    return lax.platform_dependent(a, b, cpu=wide, default=narrow)  # a CPU lacks some products of BF16


def iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)
