"""Softmax attention over a paged KV cache."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.attention.reference import positions_of
from pallas_kernels.backends import is_tiled, is_tpu
from pallas_kernels.dispatch import MIXER_OUTPUT, Backward, Operator
from pallas_kernels.errors import require_shape
from pallas_kernels.pages import Pool, require_pool
from pallas_kernels.scaled_rows import ScaledPool
from pallas_kernels.sequences import Sequences


def _with_log_sum_exp(backend: str, *arrays: Any, **options: Any) -> Array:
    """Runs the kernel that also gives the log-sum-exp, which the backward pass needs."""
    return _PARTIAL_ATTENTION.run(backend, *arrays, every=1, **options)[0]


_ATTENTION = Operator(__name__, "attention", differentiated_as=_with_log_sum_exp)
_BLOCK_ATTENTION = Operator(__name__, "block_attention", Backward(MIXER_OUTPUT))
_PARTIAL_ATTENTION = Operator(__name__, "partial_attention", Backward(MIXER_OUTPUT, reads_outputs=True))
_MIN_BLOCK = 16  # smaller blocks would leave most of a tile empty


def attention(
    q: Float[Array, "tokens heads key"],
    pool: Shaped[Array, "pages page_size key_heads width"] | ScaledPool,
    sequences: Sequences,
    *,
    scale: float,
    values: tuple[int, int],
    selected: Int[Array, "tokens picks"] | None = None,
    block: int = 1,
    causal: bool = True,
    backend: str = "auto",
) -> Float[Array, "tokens heads value"]:
    """Attends to all positions up to a token's own, or to the `selected` ones among them.

    A cached row's key is its first `key` channels, and its value is channels `values[0]` to
    `values[1]`. They overlap in MLA, and lie side by side in grouped-query attention.
    Consecutive query heads share a key head. Entries of `selected` that are negative or ahead of
    the token add nothing. The tokens' own rows must be in the pool already. Unless `causal`, each
    token sees up to the last token of its sequence. With a `block`, entry `n` of `selected`
    stands for the positions from `n * block` up to the next block.
    """
    require_attention(q, pool, values)
    if block < 1:
        raise ValueError(f"block must be at least 1, not {block}")
    sequences = sequences.checked(len(q))
    options = {"scale": scale, "values": tuple(values), "causal": causal}
    if selected is not None:
        selected = jnp.asarray(selected, jnp.int32)
        require_shape("selected", selected, (len(q), max(1, selected.shape[-1])))
        if block >= _MIN_BLOCK and (is_tiled(backend) or is_tpu(backend)):
            return _BLOCK_ATTENTION(backend, q, pool, sequences, selected, block=block, **options)
        selected = positions_of(selected, block)
    return _ATTENTION(backend, q, pool, sequences, selected, **options)


def partial_attention(
    q: Float[Array, "tokens heads key"],
    pool: Shaped[Array, "pages page_size key_heads width"] | ScaledPool,
    sequences: Sequences,
    *,
    scale: float,
    values: tuple[int, int],
    every: int,
    selected: Int[Array, "tokens picks"] | None = None,
    backend: str = "auto",
) -> tuple[Float[Array, "tokens heads value"], Float[Array, "tokens heads"]]:
    """Runs `attention` on a pool that holds the last of each `every` positions. `selected` indexes its rows.

    Also returns each softmax's log-sum-exp, so that partial results can be merged.
    A token that sees no row gets zeros, and a log-sum-exp of about -1e30.
    """
    require_attention(q, pool, values)
    options = {"scale": scale, "values": tuple(values), "causal": True, "every": every}
    return _PARTIAL_ATTENTION(backend, q, pool, sequences.checked(len(q)), selected, **options)


def require_attention(q: Array, pool: Pool, values: tuple[int, int]) -> None:
    require_shape("q", q, (None, None, None))
    require_shape("pool", pool, (None, None, None, None))
    require_pool("pool", pool)
    (_, heads, key), (key_heads, width) = q.shape, pool.shape[2:]
    if heads % key_heads:
        raise ValueError(f"{heads} query heads do not divide among {key_heads} key heads")
    if key > width or not 0 <= values[0] < values[1] <= width:
        raise ValueError(f"keys of {key} channels and values {values} do not fit rows of {width}")
