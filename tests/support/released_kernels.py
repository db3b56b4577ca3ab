"""The operators at the sizes of the released models, as shapes alone."""

import functools

import jax.numpy as jnp

from hla_jax.bench.operators import Batch, calls
from hla_jax.families import read_release
from hla_jax.families.presets import glm_cut, k31_cut
from pallas_kernels.backends import Elsewhere

from support.checkpoints import changed

MODELS = {
    "K3.1 Pro": changed(k31_cut(), {"text_config.num_experts": 896}),
    "GLM-5.3-Flash": changed(glm_cut(), {"text_config.n_routed_experts": 288}),
}
BATCHES = {"decode": Batch(16, 1, 1 << 20), "prefill": Batch(1, 2048, 1 << 20)}


def released_calls(model, phase, backend, dtype=jnp.bfloat16):
    """Each call's name, function and arguments."""
    for call in calls(read_release(MODELS[model], model), BATCHES[phase], dtype):
        yield call.name, functools.partial(call.function, backend=Elsewhere(backend)), call.shapes()
