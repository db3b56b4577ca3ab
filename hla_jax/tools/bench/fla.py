"""Runs flash-linear-attention's KDA on the inputs of `pallas_kernels.kda`."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hla_jax.analysis.operator_suite.operators import Batch
from hla_jax.tools.bench.timing import Program

NAME = "fla"
DEVICE = "cuda"


def skip_reason() -> str:
    if jax.default_backend() != "gpu":
        return "it needs a GPU"
    if not all(map(importlib.util.find_spec, ("torch", "fla"))):
        return "not installed; it needs flash-linear-attention, and torch for CUDA"
    return ""


def programs(arrays: Any, batch: Batch) -> dict[str, Callable[[], Program]]:
    """Prefill is also timed with `safe_gate`, a faster form for log-decays of at least -5, as here."""
    build = functools.partial(_Kda, arrays, batch)
    if batch.new == 1:
        return {NAME: build}
    return {NAME: build, f"{NAME}, safe_gate": functools.partial(build, safe_gate=True)}


class _Kda:
    def __init__(self, arrays: Any, batch: Batch, **options: bool) -> None:
        import torch
        from fla.ops.kda import chunk_kda, fused_recurrent_kda

        def tensor(x: np.ndarray) -> Any:  # torch cannot read NumPy's bfloat16
            return torch.from_numpy(x.astype(np.float32)).to(DEVICE, getattr(torch, x.dtype.name))

        *rows, _, state = arrays
        inputs = {
            name: tensor(x.reshape(batch.sequences, batch.new, *x.shape[1:]))
            for name, x in zip(("q", "k", "v", "g", "beta"), rows, strict=True)
        }
        # Our kernel neither scales nor normalises.
        same = {"scale": 1.0, "use_qk_l2norm_in_kernel": False, "output_final_state": True}
        function = fused_recurrent_kda if batch.new == 1 else chunk_kda
        self._function = functools.partial(function, **inputs, **same, **options)
        self._torch, self._state, self._values = torch, tensor(state), rows[2]

    def start(self) -> None:
        with self._torch.inference_mode():
            self._out, self._state = self._function(initial_state=self._state)

    def wait(self) -> None:
        self._torch.cuda.synchronize()

    def results(self) -> Any:
        out, state = (x.float().cpu().numpy().copy() for x in (self._out, self._state))
        return out.reshape(self._values.shape).astype(self._values.dtype), state
