"""Attention's backward pass, which computes the softmax again for one tile of queries at a time."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.arithmetic import einsum
from pallas_kernels.attention import native
from pallas_kernels.attention.reference import attend, positions_of
from pallas_kernels.attention.xla import last_rows_of
from pallas_kernels.backends import is_native, native_library
from pallas_kernels.derivatives import gradients
from pallas_kernels.loops import Tile, counted_loop, over_tiles
from pallas_kernels.pages import add_to_rows, max_rows, read_rows
from pallas_kernels.scaled_rows import ScaledPool
from pallas_kernels.sequences import Sequences

QUERIES, KEYS = 128, 256  # of a dense tile
GATHERED_VALUES = 1 << 20  # of the rows that a sparse tile selects


def partial_attention(
    backend: str, inputs: Any, outputs: Any, cotangents: Any, wanted: Any, **options: Any
) -> tuple[Any, ...]:
    q, pool, sequences, selected = inputs
    if selected is not None:
        return *sparse(q, pool, sequences, selected, cotangents, **options), None, None
    (out, lse), (of_out, of_lse) = outputs, cotangents
    # A score's gradient is its weight times (the weight's gradient - baseline), as in FlashAttention.
    baseline = jnp.sum(of_out.astype(jnp.float32) * out, axis=-1) - of_lse
    dense: Any = _dense
    if is_native(backend) and not isinstance(pool, ScaledPool):
        dense = functools.partial(native.dense_gradients, native_library(backend))
    return *dense(q, pool, sequences, lse, baseline, of_out, **options), None, None


def block_attention(
    backend: str, inputs: Any, outputs: None, cotangent: Array, wanted: Any, *, block: int, **options: Any
) -> tuple[Any, ...]:
    q, pool, sequences, selected = inputs
    positions = positions_of(selected, block)
    return *sparse(q, pool, sequences, positions, (cotangent, None), every=1, **options), None, None


def sparse(
    q: Array,
    pool: Array,
    sequences: Sequences,
    selected: Array,
    cotangents: tuple[Array, Array | None],
    *,
    scale: float,
    values: tuple[int, int],
    causal: bool,
    every: int,
) -> tuple[Array, Array]:
    """Returns the gradients of `q` and the pool, from the cotangents of the output and the log-sum-exp."""
    each_token = jax.vmap(functools.partial(attend, scale=scale, values=values))

    def add_tile(tile: Tile, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        picks = tile.take(selected)
        visible = (picks >= 0) & (picks <= last_rows_of(tile, sequences, causal, every))
        place = sequences, tile.sequence, picks, visible
        own = tile.take(q).astype(jnp.float32), read_rows(pool, *place), visible
        of_q, of_rows, _ = gradients(
            each_token, own, (True, True, False), jax.tree.map(tile.take, cotangents)
        )
        return tile.put(totals[0], of_q), add_to_rows(totals[1], of_rows, *place)

    size = min(QUERIES, max(1, GATHERED_VALUES // (selected.shape[1] * pool.shape[2] * pool.shape[3])))
    return over_tiles(counted_loop, sequences.boundaries, len(q), size, add_tile, _zeros(q, pool))


def _dense(
    q: Array,
    pool: Array,
    sequences: Sequences,
    lse: Array,
    baseline: Array,
    of_out: Array,
    *,
    scale: float,
    values: tuple[int, int],
    causal: bool,
    every: int,
) -> tuple[Array, Array]:
    (key_heads, width), key = pool.shape[2:], q.shape[2]
    most = max_rows(pool, sequences)
    block = min(KEYS, most)

    def add_tile(tile: Tile, totals: tuple[Array, Array]) -> tuple[Array, Array]:
        def by_key_head(x: Array) -> Array:
            grouped = tile.take(x).astype(jnp.float32).reshape(len(tile.rows), key_heads, -1, x.shape[-1])
            return grouped.swapaxes(0, 1).reshape(key_heads, -1, x.shape[-1])

        query, given = by_key_head(q) * scale, by_key_head(of_out)
        log_total, base = by_key_head(lse[..., None]), by_key_head(baseline[..., None])
        own = jnp.repeat(last_rows_of(tile, sequences, causal, every), q.shape[1] // key_heads, axis=0)

        def add_block(index: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
            positions = index * block + jnp.arange(block)
            place = sequences, tile.sequence, positions, positions <= own.max()
            rows = read_rows(pool, *place).swapaxes(0, 1)
            scores = einsum("gtd,gsd->gts", query, rows[..., :key])
            weights = jnp.exp(jnp.where(positions <= own, scores - log_total, -jnp.inf))
            of_scores = weights * (einsum("gtv,gsv->gts", given, rows[..., slice(*values)]) - base)
            of_keys = _placed(einsum("gts,gtd->sgd", of_scores, query), 0, width)
            of_values = _placed(einsum("gts,gtv->sgv", weights, given), values[0], width)
            of_query = einsum("gts,gsd->gtd", of_scores, rows[..., :key])
            return totals[0] + of_query, add_to_rows(totals[1], of_keys + of_values, *place)

        start = jnp.zeros_like(query), totals[1]
        of_query, of_pool = counted_loop(own.max() // block + 1, -(-most // block), add_block, start)
        of_query = of_query.reshape(key_heads, len(tile.rows), -1, key).swapaxes(0, 1)
        return tile.put(totals[0], scale * of_query.reshape(-1, *q.shape[1:])), of_pool

    return over_tiles(counted_loop, sequences.boundaries, len(q), QUERIES, add_tile, _zeros(q, pool))


def _placed(x: Array, start: int, width: int) -> Array:
    return jnp.pad(x, [(0, 0), (0, 0), (start, width - start - x.shape[-1])])


def _zeros(q: Array, pool: Array) -> tuple[Array, Array]:
    return jnp.zeros_like(q, jnp.float32), jnp.zeros(pool.shape, jnp.float32)
