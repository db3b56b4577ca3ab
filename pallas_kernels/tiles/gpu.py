"""Whether the tile kernels can run on this machine's GPU."""

import functools

import jax
import numpy as np

from pallas_kernels.matmul.tile import matmul
from pallas_kernels.tiles.targets import target_of
from pallas_kernels.trials import one_line, outside_jit

_GENERATIONS = ("9.", "10.")  # compute capabilities with the shared memory that the tiles take


def problem() -> str:
    """Why the kernels cannot run; empty if they can."""
    if jax.default_backend() != "gpu":
        return (
            f"it is for NVIDIA GPUs, and JAX computes on a {jax.default_backend()}. "
            'With a GPU, install "jax[cuda13]"; without one, use gpu:interpret'
        )
    device = jax.local_devices()[0]
    if not str(getattr(device, "compute_capability", "")).startswith(_GENERATIONS):
        return f"its tiles need compute capability 9 or 10, which {device.device_kind} lacks; use xla"
    return _known_answer_problem()


@functools.cache
def _known_answer_problem() -> str:
    x, matrix = np.random.default_rng().integers(-8, 9, (2, 40, 70)).astype(np.float32)

    def product() -> np.ndarray:
        return np.asarray(jax.jit(functools.partial(matmul, target_of("gpu")))(x, matrix, np.int32(len(x))))

    try:
        actual = outside_jit(product)
    except Exception as error:  # any error of the compiler is the reason to report
        return f"a small kernel failed: {one_line(error)}"
    return "" if np.array_equal(actual, x @ matrix.T) else "a small kernel gave a wrong answer"
