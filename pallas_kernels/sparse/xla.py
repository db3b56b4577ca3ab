"""Unfused selection and attention, which define the fused kernel's derivatives."""

from typing import Any

from jaxtyping import Array

from pallas_kernels.attention.xla import attention
from pallas_kernels.loops import Loop
from pallas_kernels.pages import Pooling
from pallas_kernels.select.xla import select
from pallas_kernels.sequences import Sequences


def select_and_attend(
    loop: Loop,
    index_q: Array,
    weights: Array,
    keys: Array,
    q: Array,
    pool: Array,
    sequences: Sequences,
    *,
    top_k: int,
    **options: Any,
) -> tuple[Array, Array]:
    ids = select(loop, index_q, weights, keys, sequences, top_k=top_k, pooling=Pooling(1, keys.shape[1]))
    return attention(loop, q, pool, sequences, ids, causal=True, **options), ids
