"""Prints the figures of docs/backends.md. Run it as a program, with any of 910B, A3 and 950."""

import sys

import jax.numpy as jnp

from hla_jax.analysis.operator_suite.operators import Batch, calls
from hla_jax.families import read_release
from pallas_kernels.ascend.compiler import CHIPS, compile_kernel
from pallas_kernels.tiles.calls import kernel_calls

from support.released_kernels import BATCHES, COMPILED_FORMATS, MODELS, distinct_kernels, packed_experts

STEPS = {"decode": Batch(1, 1, BATCHES["decode"].context), "prefill": BATCHES["prefill"]}


def print_tiles(label, for_gpu, for_ascend):
    for call in for_gpu:
        print(label, "GPU", call.name, call.tile, sep=" | ")
    for chip in sys.argv[1:]:
        for call in for_ascend:
            used = compile_kernel(call, CHIPS[chip]).buffers
            sizes = ", ".join(f"{name} {-(-size // 1024)} KiB" for name, size in used.items())
            print(label, chip, call.name, call.tile, sizes, sep=" | ")


if __name__ == "__main__":
    for model, config in MODELS.items():
        for phase, batch in STEPS.items():
            for call in calls(read_release(config, model), batch, jnp.bfloat16):
                mega = 1e6 * batch.tokens
                costs = f"{call.operations / mega:,.2f} MFLOP, {call.traffic / mega:,.2f} MB"
                print(model, phase, call.name, costs, sep=" | ")
        print_tiles(model, distinct_kernels(model, "gpu"), distinct_kernels(model, "ascend"))
    for stored, int8_inputs in COMPILED_FORMATS:
        experts = (packed_experts(stored, "prefill", backend, int8_inputs) for backend in ("gpu", "ascend"))
        kernels = (kernel_calls(function, *arguments) for function, arguments in experts)
        print_tiles(stored + ", INT8 inputs" * int8_inputs, *kernels)
