"""Attention on a TPU. XLA works out which pieces of the pool each tile reads, and the kernel copies them."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.attention import xla
from pallas_kernels.attention.reference import from_partial, last_rows, positions_of
from pallas_kernels.attention.tpu_softmax import ReadPlan, attend
from pallas_kernels.loops import dynamic_loop
from pallas_kernels.pages import Pooling
from pallas_kernels.sequences import Sequences
from pallas_kernels.tpu.pages import MAX_PIECE, MIN_PIECE, Pages, readable_pages
from pallas_kernels.tpu.tiles import Tiles, over_sequences

_DENSE_QUERIES = 512  # tokens times heads


def partial_attention(
    interpret: bool,
    q: Array,
    pool: Array,
    sequences: Sequences,
    selected: Array | None,
    *,
    scale: float,
    values: tuple[int, int],
    causal: bool,
    every: int,
    block: int = 1,
) -> tuple[Array, Array]:
    (tokens, heads, key), key_heads = q.shape, pool.shape[2]
    if selected is not None and block % MIN_PIECE:
        selected, block = positions_of(selected, block), 1
    max_piece = MAX_PIECE if block == 1 else math.gcd(block, MAX_PIECE)
    pages = readable_pages(pool, sequences, Pooling(1, pool.shape[1]), tokens, max_piece)
    if pages is None or not tokens:
        picks = None if selected is None else positions_of(selected, block)
        options: Any = {"scale": scale, "values": values, "causal": causal, "every": every}
        return xla.partial_attention(dynamic_loop, q, pool, sequences, picks, **options)
    owner, last = last_rows(sequences, tokens, causal, every)

    def of_tiles(tiles: Tiles, outs: tuple[Array, Array]) -> tuple[Array, ...]:
        if selected is None:
            seen = jnp.repeat(tiles.spread(last + 1), heads // key_heads, axis=1)
            plan = ReadPlan("dense", pages.table, tiles.group, seen.max(axis=1), seen)
        else:
            plan = _selection(pages, owner, last, selected, block)
        by_key_head = len(tiles), tiles.size, key_heads, heads // key_heads
        tiled = jnp.moveaxis(tiles.spread(q).reshape(*by_key_head, key), 2, 0)
        tiled = tiled.reshape(key_heads, len(tiles), -1, key)
        results = attend(interpret, tiled, pages, plan, tiles.count, scale, values)
        back = (jnp.moveaxis(x.reshape(*tiled.shape[:2], tiles.size, -1), 0, 2) for x in results)
        return tuple(map(tiles.collect, back, outs))

    size = 1 if selected is not None else min(tokens, max(1, _DENSE_QUERIES * key_heads // heads))
    return over_sequences(sequences.boundaries, tokens, size, of_tiles, xla.initial_outputs(q, values))


def _selection(pages: Pages, owner: Array, last: Array, selected: Array, block: int) -> ReadPlan:
    """Plans the reads of sparse attention, in which each tile is one token."""
    positions = positions_of(selected, block)
    seen = (positions >= 0) & (positions <= last[:, None])
    firsts = jnp.where(seen, positions, 0)[:, :: 1 if block == 1 else pages.piece]
    lists = pages.table[owner[:, None], firsts // pages.piece]
    if block == 1:
        lists = lists * pages.piece + firsts % pages.piece
    length = jnp.max(jnp.where(seen, jnp.arange(seen.shape[1]) + 1, 0), axis=1)
    kind = "token" if block == 1 else "block"
    return ReadPlan(kind, lists, jnp.arange(len(lists)), length, seen.astype(jnp.int32))


attention = block_attention = from_partial(partial_attention)
