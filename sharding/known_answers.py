"""Whether a set of devices can really exchange values. A plugin may accept a collective, and skip it."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from pallas_kernels.trials import one_line


def all_reduce_problem(devices: Sequence[Any]) -> str:
    """Why a sum over these devices fails its known-answer test; empty if it passes."""
    if len(devices) < 2:
        return "there is only one device, and an all-reduce needs two"
    # New each time, so that the answer cannot be left in memory; positive, so that every part counts.
    parts = np.random.default_rng().integers(1, 1000, (len(devices), 128)).astype(np.float32)
    split = PartitionSpec("devices")
    mesh = Mesh(np.array(devices), ("devices",))
    total = jax.shard_map(lambda x: jax.lax.psum(x, "devices"), mesh=mesh, in_specs=split, out_specs=split)
    try:
        copies = np.asarray(jax.jit(total)(parts))
    except Exception as error:  # whatever a plugin raises is the reason that is asked for
        return f"an all-reduce over {len(devices)} devices failed: {one_line(error)}"
    if not (copies == parts.sum(axis=0)).all():
        return f"an all-reduce over {len(devices)} devices gave a wrong sum"
    return ""
