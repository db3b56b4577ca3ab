"""Runs a tile kernel on its target: the chip, Pallas's interpreter, or the Ascend core simulator."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from pallas_kernels.tiles.access import cdiv
from pallas_kernels.tiles.calls import kernel_calls
from pallas_kernels.tiles.targets import Target

Place = tuple[Array, ...]  # an index into the grid


def launch(
    target: Target,
    kernel: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    *,
    name: str,
    grid: tuple[int, ...],
    tile: Mapping[str, int],
    warps: int = 4,
    stages: int = 2,
) -> list[Any]:
    """Calls `kernel(place, *inputs, *outputs)` for each place in a grid of one or two axes.

    The kernel gets a reference to each whole array. Inputs may be pytrees. An output is a shape, for an
    array of unspecified contents, or an array to update in place.
    """
    updated = {n: out for n, out in enumerate(outputs) if not isinstance(out, jax.ShapeDtypeStruct)}
    shapes = [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outputs]
    if 0 in grid:
        return [updated.get(n, jnp.zeros_like(shape)) for n, shape in enumerate(shapes)]
    programs, places = target.max_programs, math.prod(grid)
    # The grid's size is a run-time value, so that steps of all sizes share one binary.
    extent = np.array([grid[0], places], np.int32) if programs else None
    read, structure = jax.tree.flatten([extent, *inputs])
    arrays = [*read, *updated.values()]

    def body(*refs: Any) -> None:
        extent, *given = jax.tree.unflatten(structure, refs[: len(read)]) + list(refs[len(arrays) :])
        if not programs:
            return kernel(tuple(map(pl.program_id, range(len(grid)))), *given)
        program = pl.program_id(0)

        @pl.loop(0, cdiv(extent[1] - program, programs))
        def one_place(step: Array) -> None:
            number = step * programs + program
            place = (lax.rem(number, extent[0]), lax.div(number, extent[0])) if grid[1:] else (number,)
            kernel(place, *given)

    call = pl.pallas_call(
        body,
        shapes,
        grid=(min(places, programs),) if programs else grid,
        name=name,
        input_output_aliases=dict(enumerate(updated, len(read))),
        metadata={"tile": ", ".join(f"{size} {what}" for what, size in tile.items())},
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=target.mode == "interpret",
    )
    return list(_simulated(call, arrays) if target.mode == "simulate" else call(*arrays))


def _simulated(function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    from pallas_kernels.ascend import compiler, simulator

    (call,) = kernel_calls(function, *arrays)
    kernel = compiler.compile_kernel(call)

    def run(*given: Any) -> list[np.ndarray]:
        inputs = [np.ascontiguousarray(array) for array in given]
        outputs = [  # bytes of 255 are NaN, which shows what a kernel leaves unwritten
            np.full((out.size, out.dtype.itemsize), 255, np.uint8).view(out.dtype).reshape(out.shape)
            for out in call.outputs
        ]
        for source, alias in call.aliases.items():
            inputs[source] = outputs[alias] = inputs[source].copy()
        simulator.launch(kernel.hivm, kernel.grid, [*inputs, *outputs])
        return outputs

    return jax.pure_callback(run, list(call.outputs), *arrays, vmap_method="sequential")
