"""Inside a kernel: all that can be computed of a chunk of KDA without its state."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.kda.tile_inputs import Bare, Gated
from pallas_kernels.kda.xla import FORGET_ALL
from pallas_kernels.tiles.access import Index, Ref, Span, dot, store
from pallas_kernels.tiles.functions import LOG2_E, exp2
from pallas_kernels.tiles.targets import Target


class Prepared(NamedTuple):
    """With the state S at a chunk's start, and `surprise = values - recall S`:

        out = queries S + scores surprise;  S = decay * S + keys^T surprise

    `scores` and `keys` allow for what later tokens overwrite, so these sums do not cancel when keys
    repeat, and BF16 will do. Each is [heads, tokens, channels], but `decay` has a row for each chunk.
    """

    recall: Ref
    queries: Ref
    scores: Ref
    keys: Ref
    decay: Ref


def _pairs(size: int) -> tuple[Array, Array]:
    """For tokens j < i, a number whose highest bit is their level, and otherwise 0; and the diagonal."""
    i, j = (lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in range(2))
    return jnp.where(j < i, i ^ j, 0), i == j


def _inverse(overlaps: Array) -> Array:
    """Of 1 + `overlaps`, by block substitution. A power series cancels badly when keys repeat."""
    (parted, diagonal), dtype = _pairs(len(overlaps)), overlaps.dtype

    def level(n: Index, inverse: Array) -> Array:
        below = dot(inverse, jnp.where(parted >> n == 1, overlaps, 0)).astype(dtype)
        return inverse - dot(below, inverse).astype(dtype)

    first = jnp.where(diagonal, 1, jnp.where(parted == 1, -overlaps, 0))
    return lax.fori_loop(1, len(overlaps).bit_length() - 1, level, first)


def _scaled(rows: Array, dtype: Any) -> tuple[Array, Array]:
    """Rows that fit float16 whatever their size, and the factors that restore them."""
    scale = jnp.maximum(jnp.abs(rows).max(axis=1), 1e-30)[:, None]
    return (rows * (1 / scale)).astype(dtype), scale


def prepare(
    target: Target, inputs: Bare | Gated, plain: Bare, rows: Span, chunk: Index, sums: Ref, made: Prepared
) -> None:
    """`plain` has the queries and keys. Products are in the dtype of `sums`, which is from `patterns`."""
    dtype = sums.dtype
    head = inputs.head
    levels = rows.size.bit_length() - 1
    keys = Span.covering(plain.arrays[1].shape[2])

    def keep(ref: Ref, value: Array) -> None:
        store(ref, value, head, rows, Span.covering(value.shape[1]))

    log_decay = inputs.log_decay(rows, keys)
    halvings = jnp.where(log_decay < FORGET_ALL, FORGET_ALL, log_decay) * LOG2_E
    made.decay[head, chunk] = jnp.exp2(halvings.sum(axis=0))
    halvings = halvings.astype(dtype)
    (q, q_scale), (k, k_scale) = (_scaled(read(rows, keys), dtype) for read in (plain.query, plain.key))
    parted, diagonal = _pairs(rows.size)

    def decay(n: Index) -> Array:
        return exp2(target, dot(sums[n], halvings))

    def level(n: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        factor, taken = decay(n).astype(dtype), parted >> n == 1
        decayed = k * factor
        scores = jnp.where(taken, dot(q * factor, decayed.T).astype(dtype), carry[0])
        return scores, jnp.where(taken, dot(decayed, decayed.T).astype(dtype), carry[1])

    since_start = decay(levels)
    keep(made.queries, q * since_start * q_scale)
    keep(made.recall, k * since_start * k_scale)
    start = jnp.where(diagonal, dot(q, k.T), 0).astype(dtype), jnp.zeros(parted.shape, dtype)
    scores, overlaps = lax.fori_loop(0, levels, level, start)
    until_end, strength = k * decay(levels + 1).astype(dtype), inputs.beta(rows) * k_scale
    inverse = _inverse((strength * k_scale * overlaps).astype(dtype))
    keep(made.scores, q_scale * dot(scores, inverse) * strength.T)
    keep(made.keys, strength * dot(inverse.T, until_end))
