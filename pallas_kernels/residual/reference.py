"""Reference norms, and the reference mix of attention residuals."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.arithmetic import rms_normalise, zero_from


def norm(x: Array, gain: Array, bias: Array | None, rows: Array, *, eps: float) -> Array:
    x = x.astype(jnp.float32)
    if bias is None:
        return zero_from(rows, rms_normalise(x, gain, eps))
    return zero_from(rows, rms_normalise(x - x.mean(axis=-1, keepdims=True), gain, eps) + bias)


def mix_norm(
    sources: Array,
    count: Array,
    score_gain: Array,
    score_weight: Array,
    gain: Array,
    rows: Array,
    *,
    eps: float,
) -> Array:
    sources = zero_from(count, sources).astype(jnp.float32)
    scores = jnp.sum(score_weight * rms_normalise(sources, score_gain, eps), axis=-1, keepdims=True)
    present = (jnp.arange(len(sources)) < count)[:, None, None]
    shares = jax.nn.softmax(jnp.where(present, scores, -jnp.inf), axis=0)
    return norm(jnp.sum(shares * sources, axis=0), gain, None, rows, eps=eps)
