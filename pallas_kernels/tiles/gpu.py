"""Whether the tile kernels can run on this machine's GPU."""

import jax


def problem() -> str:
    if jax.default_backend() != "gpu":
        return (
            f"it is for NVIDIA GPUs, and JAX computes on a {jax.default_backend()}. "
            'With a GPU, install "jax[cuda13]"; without one, use gpu:interpret'
        )
    return ""
