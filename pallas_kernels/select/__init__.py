"""The sparse-attention indexer: which earlier tokens each token will attend to."""

from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.backends import Operator
from pallas_kernels.errors import require_shape
from pallas_kernels.pages import Pooling, checked_pooling, require_pool
from pallas_kernels.sequences import Sequences

_SELECT = Operator(__name__, "select")


def select(
    q: Float[Array, "tokens heads width"],
    weights: Float[Array, "tokens heads"],
    keys: Shaped[Array, "pages page_size width"],
    sequences: Sequences,
    *,
    top_k: int,
    pooling: Pooling | None = None,
    backend: str = "auto",
) -> Int[Array, "tokens top_k"]:
    """For each token, the `top_k` positions up to its own with the highest score,

        sum over heads of weights * max(0, q . key)

    Exact, with ties going to the lower position. They come in ascending order, padded with -1.
    The tokens' own keys must be in the pool already. With `pooling`, each key stands for a group
    of tokens, and the result numbers groups, among those that are complete at the token.
    """
    require_shape("q", q, (None, None, None))
    require_shape("weights", weights, q.shape[:2])
    require_shape("keys", keys, (None, None, q.shape[2]))
    require_pool("keys", keys)
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, not {top_k}")
    arrays = *lax.stop_gradient((q, weights, keys)), sequences.checked()
    return _SELECT(backend, *arrays, top_k=top_k, pooling=checked_pooling(keys, pooling))
