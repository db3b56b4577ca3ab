"""Whether the tile kernels can run here."""

import jax

from pallas_kernels.ascend import tools


def problem(backend: str) -> str:
    """Why a tiled backend cannot run; empty if it can."""
    if jax.config.read("jax_enable_x64"):
        return "its kernels have 32-bit indices; turn jax_enable_x64 off, or use xla"
    if backend.endswith(":interpret"):
        return ""
    if backend == "ascend:simulate":
        return tools.problem()
    if backend == "ascend":
        from pallas_kernels.ascend import device

        return device.problem()
    from pallas_kernels.tiles import gpu

    return gpu.problem()
