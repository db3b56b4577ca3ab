"""Lowers for a TPU with JAX alone. Pallas checks blocks and operations, and MLIR verifies the result."""

import dataclasses
import math

import jax
from jax.sharding import AbstractDevice, AbstractMesh

GENERATIONS = {"v5e": ("TPU v5 lite", 1), "v5p": ("TPU v5", 2), "v6e": ("TPU v6 lite", 1)}


def lowered_for(generation, traced):
    known = dict(zip(("device_kind", "num_cores"), GENERATIONS[generation], strict=True), platform="tpu")
    device = AbstractDevice(**{field.name: known[field.name] for field in dataclasses.fields(AbstractDevice)})
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        return traced.lower(lowering_platforms=("tpu",)).as_text()


def declared_bytes(call, space):
    """Blocks have two buffers each, and the last two axes of vector memory come in whole tiles."""
    mapping, total = call.params["grid_mapping"], 0
    blocks = range(
        mapping.num_index_operands, len(call.params["jaxpr"].invars) - mapping.num_scratch_operands
    )
    for number, reference in enumerate(variable.aval for variable in call.params["jaxpr"].invars):
        if str(reference.memory_space or "vmem").lower().replace("default", "vmem") == space:
            *outer, rows, lanes = 1, *reference.shape
            item = reference.dtype.itemsize
            rows += -rows % (32 // item) * (space == "vmem")
            total += (1 + (number in blocks)) * math.prod(outer) * rows * (lanes + -lanes % 128) * item
    return total
