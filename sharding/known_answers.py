"""A known-answer test of all-reduce, because a device plugin may accept a collective and skip it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from pallas_kernels.trials import one_line


def all_reduce_problem(devices: Sequence[Any]) -> str:
    """Returns why an all-reduce over these devices fails its known-answer test, or "" if it passes."""
    if len(devices) < 2:
        return "there is only one device, and an all-reduce needs two"
    # Random, so that stale memory cannot hold the answer; positive, so that every part counts.
    parts = np.random.default_rng().integers(1, 1000, (len(devices), 128)).astype(np.float32)
    split = PartitionSpec("devices")
    mesh = Mesh(np.array(devices), ("devices",))
    total = jax.shard_map(lambda x: jax.lax.psum(x, "devices"), mesh=mesh, in_specs=split, out_specs=split)
    try:
        copies = np.asarray(jax.jit(total)(parts))
    except Exception as error:  # a plugin may raise anything
        return f"an all-reduce over {len(devices)} devices failed: {one_line(error)}"
    if not (copies == parts.sum(axis=0)).all():
        return f"an all-reduce over {len(devices)} devices gave a wrong sum"
    return ""
