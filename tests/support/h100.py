"""Compiles for an H100 with JAX's CUDA plugin, without a GPU or a driver. For a process of its own."""

import dataclasses
import functools

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

DESCRIPTION = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  device_memory_size: 80000000000  memory_bandwidth: 3350000000000
}
"""


@functools.cache
def _devices():
    return topologies.get_topology_desc("h100", "cuda", target_config=DESCRIPTION, topology="1x1x1").devices


def compile_for_h100(function, arguments):
    sharding = NamedSharding(Mesh(_devices(), ("x",), axis_types=(AxisType.Auto,)), PartitionSpec())
    known = {"device_kind": _devices()[0].device_kind, "num_cores": None, "platform": "cuda"}
    device = AbstractDevice(**{field.name: known[field.name] for field in dataclasses.fields(AbstractDevice)})
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    with jax.sharding.use_abstract_mesh(AbstractMesh((1,), ("x",), (AxisType.Auto,), abstract_device=device)):
        return jax.jit(function).lower(*shapes).compile()
