"""The context manager for all work on a mesh."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from hla_jax.errors import DistributedError
from pallas_kernels.trials import one_line

_NO_MESH = jax.sharding.Mesh(np.empty((), object), ())  # JAX 0.8 does not take None


@contextlib.contextmanager
def mesh_scope(on_mesh: bool) -> Iterator[None]:
    """Suspends the caller's `jax.set_mesh`, since stages have their own, and reports a lost process."""
    if not on_mesh:
        yield
        return
    try:
        with jax.set_mesh(_NO_MESH):
            yield
    except jax.errors.JaxRuntimeError as error:
        if jax.process_count() == 1 or "RESOURCE_EXHAUSTED" in str(error):
            raise
        raise DistributedError(
            f"process {jax.process_index()} of {jax.process_count()} cannot go on, most likely because "
            f"another has stopped; start them all again. JAX says: {one_line(error)}"
        ) from error
