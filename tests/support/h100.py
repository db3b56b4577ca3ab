"""Compiles for an H100 with JAX's CUDA plugin, without a GPU or a driver. Run it as a program."""

import dataclasses
import functools
import json
import sys

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from hla_jax.planning.chips import CHIPS
from hla_jax.planning.topologies import topology_devices
from pallas_kernels.tiles.launch import launch
from pallas_kernels.tiles.targets import target_of

from support.released_kernels import BATCHES, distinct_calls


@functools.cache
def _devices():
    return topology_devices(CHIPS["h100"], 1)


def compile_for_h100(function, arguments):
    sharding = NamedSharding(Mesh(_devices(), ("x",), axis_types=(AxisType.Auto,)), PartitionSpec())
    known = {"device_kind": _devices()[0].device_kind, "num_cores": None, "platform": "cuda"}
    device = AbstractDevice(**{field.name: known[field.name] for field in dataclasses.fields(AbstractDevice)})
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("x",), (AxisType.Auto,), abstract_device=device)):
        return jax.jit(function).lower(*shapes).compile()


def oversized():
    """What the compiler says of a tile that cannot fit."""

    def kernel(place, a, b, out):
        out[...] = jnp.dot(a[...], b[...].T, preferred_element_type=jnp.float32)

    def product(a, b):
        out = jax.ShapeDtypeStruct((128, 128), jnp.float32)
        return launch(target_of("gpu"), kernel, [a, b], [out], name="oversized", grid=(1,), tile={})

    try:
        compile_for_h100(product, [jax.ShapeDtypeStruct((128, 512), jnp.bfloat16)] * 2)
    except jax.errors.JaxRuntimeError as error:
        return str(error)
    return ""


def report(model):
    kernels, working = [], dict.fromkeys(BATCHES, 0)
    for phase, function, arguments, new in distinct_calls(model, "gpu"):
        compiled = compile_for_h100(function, arguments)
        kernels += [call.name for call in new]
        working[phase] = max(working[phase], compiled.memory_analysis().temp_size_in_bytes)
    return {"kernels": kernels, "working_bytes": working, "oversized": oversized()}


if __name__ == "__main__":
    print(json.dumps(report(sys.argv[1])))
