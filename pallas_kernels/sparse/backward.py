"""The backward pass of selection with attention, which is attention's at the selected positions."""

from typing import Any

from pallas_kernels.attention.backward import sparse


def select_and_attend(
    backend: str, inputs: Any, outputs: Any, cotangents: Any, wanted: Any, *, top_k: int, **options: Any
) -> tuple[Any, ...]:
    q, pool, sequences = inputs[3:]
    found = sparse(q, pool, sequences, outputs[1], cotangents, causal=True, every=1, **options)
    return None, None, None, *found, None
