"""Reference norms, mix of attention residuals, gates and residual sums."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.arithmetic import rms_normalise, zero_from


def norm(
    x: Array, gain: Array, bias: Array | None, rows: Array, *, eps: float, gain_offset: float = 0.0
) -> Array:
    x = x.astype(jnp.float32)
    gain = gain.astype(jnp.float32) + gain_offset if gain_offset else gain
    if bias is None:
        return zero_from(rows, rms_normalise(x, gain, eps))
    return zero_from(rows, rms_normalise(x - x.mean(axis=-1, keepdims=True), gain, eps) + bias)


def mix(sources: Array, count: Array | int, score_gain: Array, score_weight: Array, eps: float) -> Array:
    sources = zero_from(jnp.asarray(count), sources).astype(jnp.float32)
    scores = jnp.sum(score_weight * rms_normalise(sources, score_gain, eps), axis=-1, keepdims=True)
    present = (jnp.arange(len(sources)) < count)[:, None, None]
    shares = jax.nn.softmax(jnp.where(present, scores, -jnp.inf), axis=0)
    return jnp.sum(shares * sources, axis=0)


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
    return norm(mix(sources, count, score_gain, score_weight, eps), gain, None, rows, eps=eps)


def gated_sum(base: Array | None, x: Array, gate: Array | None, rows: Array) -> Array:
    out = x.astype(jnp.float32) * (1 if gate is None else jax.nn.sigmoid(gate.astype(jnp.float32)))
    return zero_from(rows, out if base is None else base + out)


def add_to_sum(sums: Array, index: Array, x: Array, rows: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(sums, sums[index] + zero_from(rows, x), index, axis=0)


def finite_rows(x: Array) -> Array:
    return jnp.isfinite(x).all(axis=1)
