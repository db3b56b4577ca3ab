"""Selection as its equations read: score every position, then take the best."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.arithmetic import einsum
from pallas_kernels.pages import Pooling, addressable, read_rows
from pallas_kernels.sequences import Sequences


def scores(q: Array, weights: Array, keys: Array) -> Array:
    """[tokens, positions], from q [tokens, heads, width] and keys [positions, width]."""
    total = jnp.sum(weights[:, :, None] * jax.nn.relu(einsum("thd,sd->ths", q, keys)), axis=1)
    return jnp.where(total == 0, 0.0, total)  # -0 ties with +0


def in_order(positions: Array, real: Array) -> Array:
    last = jnp.iinfo(jnp.int32).max
    ordered = jnp.sort(jnp.where(real, positions, last).astype(jnp.int32), axis=-1)
    return jnp.where(ordered == last, -1, ordered)


def select(
    q: Array, weights: Array, keys: Array, sequences: Sequences, *, top_k: int, pooling: Pooling
) -> Array:
    positions = jnp.arange(max(top_k, addressable(keys, sequences)))

    def token(row: tuple[Array, ...]) -> Array:
        query, weight, sequence, position = row
        visible = positions <= pooling.last_complete(position)
        rows = read_rows(keys, sequences, sequence, positions, visible, pooling)
        score = scores(query[None], weight[None], rows)
        best = lax.top_k(jnp.where(visible, score[0], -jnp.inf), top_k)[1]
        return in_order(best, visible[best])

    return lax.map(token, (q, weights, *sequences.locate(len(q))))
