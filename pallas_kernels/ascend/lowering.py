"""The lowering rule for `pallas_call` on `npu`: it compiles the kernel and calls the FFI handler."""

import functools
import hashlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.pallas.pallas_call import _pallas_call_lowering
from jax.interpreters import mlir

from pallas_kernels.ascend import handler, plugin, tools
from pallas_kernels.ascend.compiler import Kernel, compile_kernel
from pallas_kernels.ascend.entry_point import SYNC_ADDRESS, WORKSPACE, entry_point
from pallas_kernels.errors import BackendError
from pallas_kernels.tiles.calls import KernelCall, pallas_call_p

MAX_BLOCKS = 65_535  # the most programs in one launch's grid

_NULL, _SYNC_ADDRESS = -1, -2  # as in launch.cc


@functools.cache
def register() -> None:
    """Registers the rule. JAX must have started, since it refuses a rule for an unknown platform."""
    mlir.register_lowering(pallas_call_p, _lower, platform=plugin.PLATFORM)


def linker_problem() -> str:
    if tools.find(linker := tools.linker(plugin.chip())):
        return ""
    return f"`{linker}`, which makes a kernel's binary, is not on PATH. {plugin.CANN_REMEDY}"


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    if params["interpret"]:
        return _pallas_call_lowering(ctx, *operands, **params)
    if problem := plugin.environment_problem() or linker_problem():
        raise BackendError(problem)
    handler.register()
    call = KernelCall.of(params, ctx.avals_in)
    launch = functools.partial(_launch, call, compile_kernel(call, plugin.chip()))
    return mlir.lower_fun(launch, multiple_results=True)(ctx, *operands)


def _launch(call: KernelCall, kernel: Kernel, *inputs: jax.Array) -> Any:
    entry, blocks = entry_point(kernel.hivm), math.prod(kernel.grid)
    if blocks > MAX_BLOCKS:
        raise BackendError(
            f"kernel {call.name} has a grid of {blocks:,} programs, and one launch takes {MAX_BLOCKS:,}"
        )
    if entry.arrays != (arrays := len(inputs) + len(call.outputs)):
        raise BackendError(f"kernel {call.name} takes {entry.arrays} arrays, and is given {arrays}")
    results, places = list(call.outputs), {}
    if entry.uses_sync_address:
        places[SYNC_ADDRESS] = _SYNC_ADDRESS
    if kernel.workspace_bytes:  # as one more result, so that XLA plans its memory
        places[WORKSPACE] = arrays
        results.append(jax.ShapeDtypeStruct((blocks, kernel.workspace_bytes), jnp.uint8))
    pointers = [*(places.get(kind, _NULL) for kind in entry.leading), *range(arrays)]

    # The binary is part of the program, so a cached executable needs nothing from the process that made it.
    assert kernel.binary is not None
    outputs = jax.ffi.ffi_call(handler.TARGET, results, input_output_aliases=call.aliases)(
        *inputs,
        name=entry.symbol,
        binary=kernel.binary,
        digest=hashlib.sha256(kernel.binary).hexdigest(),
        vector_only=entry.vector_only,
        pointers=np.array(pointers, np.int32),
        grid=np.array(kernel.grid, np.int32),
    )
    return outputs[: len(call.outputs)]
