"""Whether the TPU kernels can run on this machine."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.attention import reference as attention_reference
from pallas_kernels.attention import tpu as attention
from pallas_kernels.kda import reference as kda_reference
from pallas_kernels.kda import tpu as kda
from pallas_kernels.matmul import reference as matmul_reference
from pallas_kernels.matmul import tpu as matmul
from pallas_kernels.matmul.activation import Activation
from pallas_kernels.matmul.formats import Fp8, Mxfp4, Nvfp4
from pallas_kernels.matmul.integer_formats import Int4, Int8
from pallas_kernels.pages import Pooling
from pallas_kernels.select import reference as select_reference
from pallas_kernels.select import tpu as select
from pallas_kernels.sequences import Sequences
from pallas_kernels.trials import one_line, outside_jit


class _Call(NamedTuple):
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    arrays: tuple[Any, ...]
    options: dict[str, Any]

    def run(self, function: Callable[..., Any]) -> list[np.ndarray]:
        outputs = jax.jit(functools.partial(function, **self.options))(*self.arrays)
        return [np.asarray(leaf, float) for leaf in jax.tree.leaves(outputs)]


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
    for name, call in _calls().items():
        try:
            on_the_chip = functools.partial(call.kernel, False)  # not interpreted
            pairs = list(zip(call.run(on_the_chip), call.run(call.reference), strict=True))
        except Exception as error:  # any error of the compiler is the reason to report
            return f"a small call of {name} failed: {one_line(error)}"
        if not all(np.allclose(a, b, rtol=0, atol=0.02 * np.abs(b).max()) for a, b in pairs):
            return f"a small call of {name} gave a wrong answer"
    return ""


def _calls() -> dict[str, _Call]:
    rng: Any = np.random.default_rng(0)

    def draw(*shape: int) -> np.ndarray:
        return (rng.integers(-2, 3, shape) / 16).astype(jnp.bfloat16)

    fields = [0, 1, 12], [30, 9], [0, 1], [[3, 0, 5], [1, 4, 2]]
    sequences, q, pool = Sequences._make(map(jnp.array, fields)), draw(12, 2, 128), draw(6, 16, 1, 128)
    codes, picks = rng.integers(0, 127, (2, 256, 256), np.uint8), np.tile([0, 2, 7, 29], (12, 1))
    mxfp4 = Mxfp4(codes[..., :128], rng.integers(124, 128, (2, 256, 8), np.uint8))
    fp8 = Fp8(codes, rng.random((2, 2, 2), np.float32) / 256)
    scales, zeros = rng.random((2, 256, 8), np.float32) / 16, rng.integers(-8, 8, (2, 256, 8), np.int8)
    int4 = Int4(codes[..., :128], scales.astype(jnp.bfloat16), zeros)
    int8 = Int8(codes.view(np.int8), scales[..., :1], zeros[..., :1])
    nvfp4 = Nvfp4(codes[..., :128], rng.integers(48, 64, (2, 256, 16), np.uint8), scales[..., :1])
    routing = picks[:, 1:3] % 2, np.ones((12, 2), np.float32), np.int32(12)
    gates, states = (-abs(draw(*q.shape)), 8 * abs(draw(12, 2))), np.zeros((2, 2, 128, 128), np.float32)
    recurrence = q, draw(*q.shape), draw(*q.shape), *gates, sequences.boundaries, states
    scoring, top_k = (q, draw(12, 2), pool[:, :, 0], sequences), {"top_k": 8, "pooling": Pooling(1, 16)}

    def attend(selected: Any, **block: int) -> _Call:
        def reference(*arrays: Any, block: int = 1, **options: Any) -> Any:
            positions = attention_reference.positions_of(arrays[-1], block)
            return attention_reference.attention(*arrays[:-1], positions, **options)

        options = {"scale": 8.0, "values": (0, 128), "causal": True, **block}
        return _Call(attention.attention, reference, (q, pool, sequences, selected), options)

    def experts(*stacks: Any) -> _Call:
        arrays, options = (draw(12, 256), *stacks, *routing), {"activation": Activation(4.0, 25.0)}
        return _Call(matmul.routed_mlp, matmul_reference.routed_mlp, arrays, options)

    return {
        "kda": _Call(kda.kda, kda_reference.kda, recurrence, {}),
        "select": _Call(select.scored_select, select_reference.scored_select, scoring, top_k),
        "dense attention": attend(None),
        "attention over tokens": attend(picks),
        "attention over blocks": attend(picks, block=16),
        "routed_mlp": experts(mxfp4, fp8, draw(2, 256, 256)),
        "routed_mlp on INT4, NVFP4 and INT8": experts(int4, nvfp4, int8),
    }
