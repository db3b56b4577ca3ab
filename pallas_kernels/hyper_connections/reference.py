"""Reference hyper-connections."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.arithmetic import narrow_sigmoid, ordered_sum, rounded


class Mixing(NamedTuple):
    """How a sublayer's output, and the old streams, go into each new stream."""

    output: Float[Array, "tokens streams"]
    streams: Float[Array, "tokens old new"]


def read_streams(
    streams: Array, logits: Array, scales: Array, bias: Array, *, eps: float, iterations: int
) -> tuple[Array, Mixing]:
    count = streams.shape[1]
    logits = rounded(logits * scales[jnp.array([0] * count + [1] * count + [2] * count**2)]) + bias
    reads, writes, mixes = jnp.split(logits, [count, 2 * count], axis=1)
    x = ordered_sum((narrow_sigmoid(reads) + eps)[..., None] * streams, 1)[:, 0]
    matrix = _doubly_stochastic(mixes.reshape(-1, count, count), eps, iterations)
    return x, Mixing(2 * narrow_sigmoid(writes), matrix)


def write_streams(streams: Array, out: Array, mixing: Mixing) -> Array:
    new = rounded(mixing.output[..., None] * out[:, None])
    for old in range(streams.shape[1]):
        new += rounded(mixing.streams[:, old, :, None] * streams[:, old, None])
    return new


def _doubly_stochastic(logits: Float[Array, "tokens old new"], eps: float, iterations: int) -> Array:
    def balanced(matrix: Array, axis: int) -> Array:
        return matrix / (ordered_sum(matrix, axis) + eps)

    shares = jnp.exp(logits - lax.stop_gradient(logits.max(axis=2, keepdims=True)))
    first = balanced(rounded(shares / ordered_sum(shares, 2)) + eps, 1)
    return lax.fori_loop(1, iterations, lambda _, matrix: balanced(balanced(matrix, 2), 1), first)
