"""In-kernel code for the part of a KDA chunk that does not depend on the recurrent state."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.kda.tile_inputs import Bare, Gated
from pallas_kernels.kda.xla import MIN_LOG_DECAY
from pallas_kernels.tiles.access import Index, Ref, Span, dot, store
from pallas_kernels.tiles.functions import LOG2_E, exp2
from pallas_kernels.tiles.targets import Target


class Prepared(NamedTuple):
    """A chunk's state-independent terms. With the state S at its start, and `delta = values - read_keys S`:

        out = queries S + scores delta;  S = decay * S + keys^T delta

    `scores` and `keys` allow for what later tokens overwrite, so these sums do not cancel when keys
    repeat, and BF16 suffices. Each is [heads, tokens, channels], but `decay` has a row for each chunk.
    """

    read_keys: Ref
    queries: Ref
    scores: Ref
    keys: Ref
    decay: Ref


def _pairs(size: int) -> tuple[Array, Array]:
    """Returns a matrix whose highest set bit is the level of tokens j < i, 0 elsewhere, and the diagonal."""
    i, j = (lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in range(2))
    return jnp.where(j < i, i ^ j, 0), i == j


def _inverse(overlaps: Array) -> Array:
    """Inverts I + `overlaps` by block substitution. A power series cancels badly when keys repeat."""
    (pair_bits, diagonal), dtype = _pairs(len(overlaps)), overlaps.dtype

    def level(n: Index, inverse: Array) -> Array:
        below = dot(inverse, jnp.where(pair_bits >> n == 1, overlaps, 0)).astype(dtype)
        return inverse - dot(below, inverse).astype(dtype)

    first = jnp.where(diagonal, 1, jnp.where(pair_bits == 1, -overlaps, 0))
    return lax.fori_loop(1, len(overlaps).bit_length() - 1, level, first)


def _scaled(rows: Array, dtype: Any) -> tuple[Array, Array]:
    """Scales each row to fit float16, and also returns the factors that restore it."""
    scale = jnp.maximum(jnp.abs(rows).max(axis=1), 1e-30)[:, None]
    return (rows * (1 / scale)).astype(dtype), scale


def prepare(
    target: Target, inputs: Bare | Gated, plain: Bare, rows: Span, chunk: Index, sums: Ref, terms: Prepared
) -> None:
    """Writes one chunk of `terms`. `plain` has q and k. Matmuls use the dtype of the masks `sums`."""
    dtype = sums.dtype
    head = inputs.head
    levels = rows.size.bit_length() - 1
    keys = Span.covering(plain.arrays[1].shape[2])

    def keep(ref: Ref, value: Array) -> None:
        store(ref, value, head, rows, Span.covering(value.shape[1]))

    log_decay = inputs.log_decay(rows, keys)
    log2_decay = jnp.where(log_decay < MIN_LOG_DECAY, MIN_LOG_DECAY, log_decay) * LOG2_E
    terms.decay[head, chunk] = jnp.exp2(log2_decay.sum(axis=0))
    log2_decay = log2_decay.astype(dtype)
    (q, q_scale), (k, k_scale) = (_scaled(read(rows, keys), dtype) for read in (plain.query, plain.key))
    pair_bits, diagonal = _pairs(rows.size)

    def decay(n: Index) -> Array:
        return exp2(target, dot(sums[n], log2_decay))

    def level(n: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        factor, taken = decay(n).astype(dtype), pair_bits >> n == 1
        decayed = k * factor
        scores = jnp.where(taken, dot(q * factor, decayed.T).astype(dtype), carry[0])
        return scores, jnp.where(taken, dot(decayed, decayed.T).astype(dtype), carry[1])

    since_start = decay(levels)
    keep(terms.queries, q * since_start * q_scale)
    keep(terms.read_keys, k * since_start * k_scale)
    start = jnp.where(diagonal, dot(q, k.T), 0).astype(dtype), jnp.zeros(pair_bits.shape, dtype)
    scores, overlaps = lax.fori_loop(0, levels, level, start)
    until_end, strength = k * decay(levels + 1).astype(dtype), inputs.beta(rows) * k_scale
    inverse = _inverse((strength * k_scale * overlaps).astype(dtype))
    keep(terms.scores, q_scale * dot(scores, inverse) * strength.T)
    keep(terms.keys, strength * dot(inverse.T, until_end))
