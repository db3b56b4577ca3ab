"""Reference selection: score every position, then take the best."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.arithmetic import einsum
from pallas_kernels.pages import Pooling, max_rows, read_rows
from pallas_kernels.sequences import Sequences


def scores(q: Array, weights: Array, keys: Array) -> Array:
    """Returns scores [tokens, positions] from q [tokens, heads, width] and keys [positions, width]."""
    total = jnp.sum(weights[:, :, None] * jax.nn.relu(einsum("thd,sd->ths", q, keys)), axis=1)
    return jnp.where(total == 0, 0.0, total)  # -0 ties with +0


def sort_positions(positions: Array, real: Array, *along: Array) -> tuple[Array, ...]:
    """Sorts the `real` positions and pads them with -1. The arrays in `along` are permuted to match."""
    last = jnp.iinfo(jnp.int32).max
    ordered, *rest = lax.sort((jnp.where(real, positions, last).astype(jnp.int32), *along))
    return jnp.where(ordered == last, -1, ordered), *rest


def without_scores(scored_select: Callable[..., Any]) -> Callable[..., Array]:
    """Builds a backend's `select` from its `scored_select`."""
    return lambda *arrays, **options: scored_select(*arrays, **options)[0]


def scored_select(
    q: Array, weights: Array, keys: Array, sequences: Sequences, *, top_k: int, pooling: Pooling
) -> tuple[Array, ...]:
    positions = jnp.arange(max(top_k, max_rows(keys, sequences)))

    def token(row: tuple[Array, ...]) -> tuple[Array, ...]:
        query, weight, sequence, position = row
        visible = positions <= pooling.last_complete(position)
        rows = read_rows(keys, sequences, sequence, positions, visible, pooling)
        score = scores(query[None], weight[None], rows)
        highest, best = lax.top_k(jnp.where(visible, score[0], -jnp.inf), top_k)
        return sort_positions(best, visible[best], highest)

    return lax.map(token, (q, weights, *sequences.locate(len(q))))


select = without_scores(scored_select)
