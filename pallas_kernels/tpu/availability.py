"""Whether the TPU kernels can run on this machine."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import attention
from pallas_kernels.backends import CompileOnlyBackend
from pallas_kernels.kda import kda
from pallas_kernels.matmul import routed_mlp
from pallas_kernels.matmul.activation import Activation
from pallas_kernels.matmul.formats import Fp8, Mxfp4
from pallas_kernels.select import scored_select
from pallas_kernels.sequences import Sequences
from pallas_kernels.trials import one_line, outside_jit


def problem() -> str:
    """Why the kernels cannot run; empty if they can."""
    if jax.default_backend() != "tpu":
        return (
            f"it is for TPUs, and JAX computes on a {jax.default_backend()}. "
            "With a TPU, install the `tpu` extra; without one, use tpu:interpret"
        )
    return _known_answers_problem()


@functools.cache
def _known_answers_problem() -> str:
    return outside_jit(first_problem)


def first_problem() -> str:
    """Compares each kernel with `reference` on inputs that are exact in BF16, and names the first to fail."""
    for name, (function, *arrays) in _calls().items():
        try:
            pairs = list(zip(_run(function, arrays, "tpu"), _run(function, arrays, "reference"), strict=True))
        except Exception as error:  # any error of the compiler is the reason to report
            return f"a small call of {name} failed: {one_line(error)}"
        if not all(np.allclose(a, b, rtol=0, atol=0.02 * np.abs(b).max()) for a, b in pairs):
            return f"a small call of {name} gave a wrong answer"
    return ""


def _run(function: Callable[..., Any], arrays: list[Any], backend: str) -> list[np.ndarray]:
    outputs = jax.jit(functools.partial(function, backend=CompileOnlyBackend(backend)))(*arrays)
    return [np.asarray(leaf, float) for leaf in jax.tree.leaves(outputs)]


def _calls() -> dict[str, tuple[Callable[..., Any], *tuple[Any, ...]]]:
    rng: Any = np.random.default_rng(0)

    def draw(*shape: int) -> np.ndarray:
        return (rng.integers(-2, 3, shape) / 16).astype(jnp.bfloat16)

    fields = [0, 1, 12], [30, 9], [0, 1], [[3, 0, 5], [1, 4, 2]]
    sequences, q, pool = Sequences._make(map(jnp.array, fields)), draw(12, 2, 128), draw(6, 16, 1, 128)
    attend = functools.partial(attention, sequences=sequences, scale=8.0, values=(0, 128))
    codes, picks = rng.integers(0, 127, (2, 256, 256), np.uint8), np.tile([0, 2, 7, 29], (12, 1))
    mxfp4 = Mxfp4(codes[..., :128], rng.integers(124, 128, (2, 256, 8), np.uint8))
    fp8 = Fp8(codes, rng.random((2, 2, 2), np.float32) / 256)
    routing = picks[:, 1:3] % 2, np.ones((12, 2), np.float32)
    recurrence = q, draw(*q.shape), draw(*q.shape), -abs(draw(*q.shape)), 8 * abs(draw(12, 2))
    return {
        "kda": (functools.partial(kda, boundaries=fields[0]), *recurrence),
        "select": (functools.partial(scored_select, top_k=8), q, draw(12, 2), pool[:, :, 0], sequences),
        "dense attention": (attend, q, pool),
        "attention over tokens": (functools.partial(attend, selected=picks), q, pool),
        "attention over blocks": (functools.partial(attend, selected=picks, block=16), q, pool),
        "routed_mlp": (
            functools.partial(routed_mlp, activation=Activation(4.0, 25.0)),
            *(draw(12, 256), mxfp4, fp8, draw(2, 256, 256), *routing),
        ),
    }
