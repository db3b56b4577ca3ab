"""Whether the tile kernels can run on an Ascend card."""

import jax


def problem() -> str:
    return f"it is for Ascend cards, and JAX computes on a {jax.default_backend()}"
