"""Mixes attention residuals with an online softmax, which reads only the sources in use, once each."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.arithmetic import einsum
from pallas_kernels.loops import Loop
from pallas_kernels.residual import reference


def norm(loop: Loop, x: Array, gain: Array, bias: Array | None, rows: Array, **options: float) -> Array:
    return reference.norm(x, gain, bias, rows, **options)  # XLA fuses the definition as it stands


def mix_norm(
    loop: Loop,
    sources: Array,
    count: Array,
    score_gain: Array,
    score_weight: Array,
    gain: Array,
    rows: Array,
    *,
    eps: float,
) -> Array:
    probe = score_gain.astype(jnp.float32) * score_weight

    def absorb(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, total, mixed = carry
        source = jnp.where(index < count, sources[index], 0).astype(jnp.float32)
        # Dot products, since they round less over a wide row than XLA's reductions do.
        mean_square = einsum("tw,tw->t", source, source) / source.shape[1]
        score = einsum("tw,w->t", source, probe) * lax.rsqrt(mean_square + eps)
        score = jnp.where(index < count, score[:, None], -jnp.inf)
        higher = lax.stop_gradient(jnp.maximum(peak, score))
        share, shrink = jnp.exp(score - higher), jnp.exp(peak - higher)
        return higher, total * shrink + share, mixed * shrink + share * source

    zeros = jnp.zeros((sources.shape[1], 1), jnp.float32)
    start = zeros - jnp.inf, zeros, jnp.zeros(sources.shape[1:], jnp.float32)
    _, total, mixed = loop(count, len(sources), absorb, start)
    return reference.norm(mixed / total, gain, None, rows, eps=eps)
