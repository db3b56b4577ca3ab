"""The operators at the sizes of the released models, as shapes alone."""

import functools

import jax.numpy as jnp

from hla_jax.analysis.operator_suite.operators import Batch, calls
from hla_jax.families import read_release
from hla_jax.families.presets import glm_cut, k31_cut
from pallas_kernels.backends import CompileOnlyBackend
from pallas_kernels.tiles.calls import kernel_calls

from support.checkpoints import changed

MODELS = {
    "K3.1 Pro": changed(k31_cut(), {"text_config.num_experts": 896}),
    "GLM-5.3-Flash": changed(glm_cut(), {"text_config.n_routed_experts": 288}),
}
BATCHES = {"decode": Batch(16, 1, 1 << 20), "prefill": Batch(1, 2048, 1 << 20)}


def released_calls(model, phase, backend, dtype=jnp.bfloat16):
    """Each call's name, function and arguments. Pools are as on an accelerator."""
    for call in calls(read_release(MODELS[model], model), BATCHES[phase], dtype, backend):
        function = functools.partial(call.function, backend=CompileOnlyBackend(backend))
        yield call.name, function, call.shapes()


def distinct_calls(model, backend):
    """Those that have a kernel, or a tile, that no earlier call has. Each comes with those kernels."""
    seen = set()
    for phase in BATCHES:
        for name, function, arguments in released_calls(model, phase, backend):
            new = [
                call
                for call in kernel_calls(function, *arguments)
                if (name, call.name, call.tile) not in seen
            ]
            seen |= {(name, call.name, call.tile) for call in new}
            if new:
                yield phase, function, arguments, new


def distinct_kernels(model, backend):
    return [call for *_, new in distinct_calls(model, backend) for call in new]
