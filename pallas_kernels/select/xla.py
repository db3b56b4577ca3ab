"""Selection over blocks of keys, keeping only the best so far."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.loops import Loop, Tile, over_tiles
from pallas_kernels.pages import Pooling, max_rows, read_rows
from pallas_kernels.select.reference import scores, sort_positions, without_scores
from pallas_kernels.sequences import Sequences

QUERIES, KEYS = 64, 512


def scored_select(
    loop: Loop, q: Array, weights: Array, keys: Array, sequences: Sequences, *, top_k: int, pooling: Pooling
) -> tuple[Array, ...]:
    most = max_rows(keys, sequences)
    block = min(most, max(KEYS, top_k))

    def choose(tile: Tile, outs: tuple[Array, ...]) -> tuple[Array, ...]:
        query, weight = tile.take(q), tile.take(weights)
        own = jnp.where(tile.real, sequences.past[tile.sequence] + tile.offsets, -1)
        own = pooling.last_complete(own)[:, None]

        def merge(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            positions = index * block + jnp.arange(block, dtype=jnp.int32)
            rows = read_rows(keys, sequences, tile.sequence, positions, positions <= own.max(), pooling)
            score = jnp.where(positions <= own, scores(query, weight, rows), -jnp.inf)
            # top_k is stable, and the earlier positions come first.
            score, picks = lax.top_k(jnp.concatenate([best[0], score], axis=1), top_k)
            earlier = jnp.take_along_axis(best[1], jnp.minimum(picks, top_k - 1), axis=1)
            return score, jnp.where(picks < top_k, earlier, positions[0] + picks - top_k)

        shape = (len(own), top_k)
        none = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, -1, jnp.int32)
        highest, best = loop(own.max() // block + 1, -(-most // block), merge, none)
        return tuple(map(tile.put, outs, sort_positions(best, (best >= 0) & (best <= own), highest)))

    ids = jnp.full((len(q), top_k), -1, jnp.int32)
    outs: tuple[Array, ...] = ids, jnp.zeros(ids.shape, jnp.float32)
    return over_tiles(loop, sequences.boundaries, len(q), QUERIES, choose, outs)


select = without_scores(scored_select)
