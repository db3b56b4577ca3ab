"""Everything that this package needs of JAX's private modules."""

from typing import Any

from jax._src import distributed


def coordinator_client() -> Any:
    """Returns the connection that `jax.distributed.initialize` has made, or None."""
    return distributed.global_state.client
