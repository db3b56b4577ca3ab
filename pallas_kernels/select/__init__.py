"""DSA's lightning indexer, which selects the earlier tokens that each token attends to."""

import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.backends import is_tiled
from pallas_kernels.dispatch import SELECTION, Operator
from pallas_kernels.errors import require_shape
from pallas_kernels.matmul import matmul
from pallas_kernels.matmul.formats import Weight, require_weight
from pallas_kernels.pages import Pool, Pooling, checked_pooling, require_pool
from pallas_kernels.scaled_rows import ScaledPool
from pallas_kernels.sequences import Sequences

_SELECT = Operator(__name__, "select")
_SCORED = Operator(__name__, "scored_select")
_PROJECTED = Operator(__name__, "project_and_select")


def select(
    q: Float[Array, "tokens heads width"],
    weights: Float[Array, "tokens heads"],
    keys: Shaped[Array, "pages page_size width"] | ScaledPool,
    sequences: Sequences,
    *,
    top_k: int,
    pooling: Pooling | None = None,
    backend: str = "auto",
) -> Int[Array, "tokens top_k"]:
    """Returns for each token the `top_k` positions up to its own with the highest score,

        sum over heads of weights * max(0, q . key)

    The top-k is exact, and ties go to the lower position. Positions ascend, and are padded with -1.
    A score that is NaN counts as highest.
    The tokens' own keys must be in the pool already. With `pooling`, each key stands for a group
    of tokens, and the result holds indices of the groups that are complete at the token.
    """
    require_shape("q", q, (None, None, None))
    require_selection(q.shape, weights, keys, top_k)
    arrays = *lax.stop_gradient((q, weights, keys)), sequences.checked(len(weights))
    ids = _SELECT(backend, *arrays, top_k=top_k, pooling=checked_pooling(keys, pooling))
    return checkpoint_name(ids, SELECTION)


def scored_select(
    q: Float[Array, "tokens heads width"],
    weights: Float[Array, "tokens heads"],
    keys: Shaped[Array, "pages page_size width"] | ScaledPool,
    sequences: Sequences,
    *,
    top_k: int,
    pooling: Pooling | None = None,
    backend: str = "auto",
) -> tuple[Int[Array, "tokens top_k"], Float[Array, "tokens top_k"]]:
    """Runs `select`, and also returns each position's score, so that several selections can be merged.

    A NaN score is returned as infinity, and the score of padding as minus infinity.
    """
    require_selection(q.shape, weights, keys, top_k)
    arrays = *lax.stop_gradient((q, weights, keys)), sequences.checked(len(weights))
    ids, scores = _SCORED(backend, *arrays, top_k=top_k, pooling=checked_pooling(keys, pooling))
    ids, scores = checkpoint_name(ids, SELECTION), checkpoint_name(scores, SELECTION)
    return ids, jnp.where(ids < 0, -jnp.inf, jnp.where(jnp.isnan(scores), jnp.inf, scores))


def project_and_select(
    x: Float[Array, "tokens inputs"],
    projection: Weight,
    weights: Float[Array, "tokens heads"],
    keys: Shaped[Array, "pages page_size width"] | ScaledPool,
    sequences: Sequences,
    *,
    top_k: int,
    pooling: Pooling | None = None,
    backend: str = "auto",
) -> tuple[Int[Array, "tokens top_k"], Float[Array, "tokens heads width"]]:
    """Runs `select` on the queries `matmul(x, projection)`, and also returns them. Neither has a gradient.

    On Ascend and GPUs, the kernel that scores also projects, unless that would leave cores idle.
    """
    require_shape("x", x, (None, None))
    require_shape("weights", weights, (len(x), None))
    require_shape("keys", keys, (None, None, None))
    shape, sequences = (*weights.shape, keys.shape[2]), sequences.checked(len(weights))
    require_selection(shape, weights, keys, top_k)
    require_weight("projection", projection, (shape[1] * shape[2], x.shape[1]))
    x, projection, weights, keys = lax.stop_gradient((x, projection, weights, keys))
    pooling = checked_pooling(keys, pooling)
    if is_tiled(backend):
        ids, q = _PROJECTED(backend, x, projection, weights, keys, sequences, top_k=top_k, pooling=pooling)
        return checkpoint_name(ids, SELECTION), q
    q = matmul(x, projection, rows=sequences.boundaries[-1], backend=backend).reshape(shape)
    return select(q, weights, keys, sequences, top_k=top_k, pooling=pooling, backend=backend), q


def require_selection(q_shape: tuple[int, ...], weights: Array, keys: Pool, top_k: int) -> None:
    require_shape("weights", weights, q_shape[:2])
    require_shape("keys", keys, (None, None, q_shape[2]))
    require_pool("keys", keys)
    if isinstance(keys, ScaledPool) and keys.dtype.split:
        raise ValueError(f"an index key has one scale, so its split must be 0, not {keys.dtype.split}")
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, not {top_k}")
