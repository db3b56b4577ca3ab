"""Norms, alone and fused with the mix of attention residuals. `rows` is as for `matmul`."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels.dispatch import Operator
from pallas_kernels.errors import require_shape
from pallas_kernels.sequences import row_count

_NORM = Operator(__name__, "norm")
_MIX_NORM = Operator(__name__, "mix_norm")


def norm(
    x: Float[Array, "tokens width"],
    gain: Float[Array, " width"],
    bias: Float[Array, " width"] | None = None,
    *,
    eps: float,
    rows: Int[Array, ""] | int | None = None,
    backend: str = "auto",
) -> Float[Array, "tokens width"]:
    """Applies RMSNorm, or with a `bias` LayerNorm, which also subtracts the mean."""
    require_shape("x", x, (None, None))
    require_shape("gain", gain, x.shape[1:])
    if bias is not None:
        require_shape("bias", bias, x.shape[1:])
    return _NORM(backend, x, gain, bias, row_count(rows, x), eps=eps).astype(x.dtype)


def mix_norm(
    sources: Float[Array, "sources tokens width"],
    count: Int[Array, ""] | int,
    score_gain: Float[Array, " width"],
    score_weight: Float[Array, " width"],
    gain: Float[Array, " width"],
    *,
    eps: float,
    rows: Int[Array, ""] | int | None = None,
    backend: str = "auto",
) -> Float[Array, "tokens width"]:
    """Applies RMSNorm to a softmax-weighted average of the first `count` sources.

    A source's score is `score_weight . RMS(source; score_gain)`.
    """
    require_shape("sources", sources, (None, None, None))
    for name, vector in (("score_gain", score_gain), ("score_weight", score_weight), ("gain", gain)):
        require_shape(name, vector, sources.shape[2:])
    used = jnp.asarray(sources.shape[1] if rows is None else rows, jnp.int32)
    count = jnp.asarray(count, jnp.int32)
    out = _MIX_NORM(backend, sources, count, score_gain, score_weight, gain, used, eps=eps)
    return out.astype(sources.dtype)
