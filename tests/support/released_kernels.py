"""The operators at the sizes of the released models, as shapes alone."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from hla_jax.analysis.operator_suite.operators import Batch, attention_calls, calls
from hla_jax.families import read_release
from hla_jax.families.presets import glm_cut, k31_cut
from pallas_kernels.backends import CompileOnlyBackend
from pallas_kernels.tiles.calls import kernel_calls

from support.checkpoints import changed
from support.quantised import weight, with_int8_inputs

MODELS = {
    "K3.1 Pro": changed(k31_cut(), {"text_config.num_experts": 896}),
    "GLM-5.3-Flash": changed(glm_cut(), {"text_config.n_routed_experts": 288}),
}
BATCHES = {"decode": Batch(16, 1, 1 << 20), "prefill": Batch(1, 2048, 1 << 20)}
# Each is a format and its `int8_inputs`. Between them they take every reader, kind of code and kind of scale.
COMPILED_FORMATS = [
    ("nvfp4", False),
    ("mxfp8", False),
    ("int8-row-zero", False),
    ("int8-32-zero", False),
    ("int4-32", False),
    ("int4-128-zero", False),
    ("mxfp4", True),
]


def released_calls(model, phase, backend, dtype=jnp.bfloat16, codes=None):
    """Each call's name, function and arguments. Pools are as on an accelerator.

    With `codes`, they are only those that read the KV cache, which has scaled rows of that dtype.
    """
    batch = BATCHES[phase]
    if codes:  # the index keys of 16 sequences would take 2.1 GiB, which is left to XLA
        batch = dataclasses.replace(batch, sequences=min(batch.sequences, 8))
    release, rest = read_release(MODELS[model], model), (batch, dtype, backend)
    mixer = release.config.layers[-1].mixer
    for call in attention_calls(mixer, *rest, np.dtype(codes)) if codes else calls(release, *rest):
        function = functools.partial(call.function, backend=CompileOnlyBackend(backend))
        yield call.name, function, call.shapes()


def distinct_calls(model, backend, codes=None):
    """Those that have a kernel, or a tile, that no earlier call has. Each comes with those kernels."""
    seen = set()
    for phase in BATCHES:
        for name, function, arguments in released_calls(model, phase, backend, codes=codes):
            new = [
                call
                for call in kernel_calls(function, *arguments)
                if (name, call.name, call.tile) not in seen
            ]
            seen |= {(name, call.name, call.tile) for call in new}
            if new:
                yield phase, function, arguments, new


def distinct_kernels(model, backend, codes=None):
    return [call for *_, new in distinct_calls(model, backend, codes) for call in new]


def weight_shapes(stored, *shape, int8_inputs=False):
    """A weight as shapes alone, in a format of `support.quantised` whose rows have scales of their own."""
    row, _ = weight(np.random.default_rng(0), stored, 1, shape[-1])
    row = with_int8_inputs(row) if int8_inputs else row
    return jax.tree.map(lambda part: jax.ShapeDtypeStruct((*shape[:-1], part.shape[-1]), part.dtype), row)


def packed_experts(stored, phase, backend, int8_inputs=False):
    """The function and arguments of K3.1 Pro's routed experts, with their weights in another format."""
    by_name = {name: call for name, *call in released_calls("K3.1 Pro", phase, backend)}
    function, (x, *stacks, experts, shares) = by_name["routed_mlp"]
    stacks = [weight_shapes(stored, *stack.shape, int8_inputs=int8_inputs) for stack in stacks]
    return function, (x, *stacks, experts, shares)
