"""Softmax attention over a pool of pages."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.backends import Operator
from pallas_kernels.errors import require_shape
from pallas_kernels.pages import require_pool
from pallas_kernels.sequences import Sequences

_ATTENTION = Operator(__name__, "attention")


def attention(
    q: Float[Array, "tokens heads key"],
    pool: Shaped[Array, "pages page_size key_heads width"],
    sequences: Sequences,
    *,
    scale: float,
    values: tuple[int, int],
    selected: Int[Array, "tokens picks"] | None = None,
    causal: bool = True,
    backend: str = "auto",
) -> Float[Array, "tokens heads value"]:
    """Attention over all positions up to a token's own or over the `selected` among them.

    A cached row's key is its first `key` channels, and its value is channels `values[0]` to
    `values[1]`. They overlap in latent attention, and lie side by side in grouped-query attention.
    Consecutive query heads share a key head. Entries of `selected` that are negative or ahead of
    the token add nothing. The tokens' own rows must be in the pool already. Unless `causal`, each
    token sees as far as the last of its sequence does.
    """
    require_shape("q", q, (None, None, None))
    require_shape("pool", pool, (None, None, None, None))
    require_pool("pool", pool)
    (tokens, heads, key), (key_heads, width) = q.shape, pool.shape[2:]
    if heads % key_heads:
        raise ValueError(f"{heads} query heads do not divide among {key_heads} key heads")
    if key > width or not 0 <= values[0] < values[1] <= width:
        raise ValueError(f"keys of {key} channels and values {values} do not fit rows of {width}")
    if selected is not None:
        selected = jnp.asarray(selected, jnp.int32)
        require_shape("selected", selected, (tokens, max(1, selected.shape[-1])))
    options = {"scale": scale, "values": tuple(values), "causal": causal}
    return _ATTENTION(backend, q, pool, sequences.checked(), selected, **options)
