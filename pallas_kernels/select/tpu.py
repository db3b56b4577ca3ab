"""Scores and top-k as one TPU kernel. A tile's scores never leave the chip's vector memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array

from pallas_kernels.loops import dynamic_loop
from pallas_kernels.pages import Pooling, max_rows
from pallas_kernels.select import xla
from pallas_kernels.select.tpu_top_k import MASKED, SQUARE, choose, ranks_of, scores_of, square
from pallas_kernels.sequences import Sequences
from pallas_kernels.tpu import LANES
from pallas_kernels.tpu.launch import Blocked, dot, iota, launch, size_of
from pallas_kernels.tpu.pages import Pages, as_scalar_rows, buffers_for, double_buffered, readable_pages
from pallas_kernels.tpu.tiles import Tiles, over_sequences, rounded_up

_KEYS, _MAX_TOKENS, _MAX_SCORES = 1024, 8, 1 << 22


def _kernel(top_k: int, _: Any, longest: Any, lengths: Any, *refs: Any) -> None:
    table, q, weights, keys, *outs, ranks, buffers, done = refs
    tile, size = pl.program_id(0), ranks.shape[0]
    heads, squares = q.shape[0] // size, pl.cdiv(longest[tile], SQUARE)
    ranks[:, square(jnp.maximum(squares - 1, 0))] = jnp.full((size, LANES, LANES), MASKED, jnp.int32)

    def score(step: Array, buffer: Any) -> None:
        rows = buffer[...].reshape(_KEYS, -1)[:, : q.shape[1]]
        terms = weights[...] * jnp.maximum(dot(q[...], rows, transposed=True), 0)
        shape = _KEYS // LANES, LANES
        position = step * _KEYS + iota(shape, 0) * LANES + iota(shape, 1)
        for token in range(size):
            total = jnp.sum(terms[token * heads : (token + 1) * heads], axis=0, keepdims=True)
            folded = jnp.concatenate(jnp.split(total, shape[0], axis=1), axis=0)
            seen = jnp.where(position < lengths[tile * size + token], ranks_of(folded), MASKED)
            ranks[token, pl.ds(pl.multiple_of(step * shape[0], shape[0]), shape[0])] = seen

    double_buffered(lambda n: keys.at[0, table[0, n]], buffers, done, pl.cdiv(longest[tile], _KEYS), score)

    @pl.loop(0, size)
    def one_token(token: Array) -> None:
        length = lengths[tile * size + token]
        choose(ranks.at[token], squares, length, top_k, *(out.at[token] for out in outs))


def _of_tiles(
    interpret: bool,
    tiles: Tiles,
    q: Array,
    weights: Array,
    lengths: Array,
    pages: Pages,
    top_k: int,
    results: int,
) -> list[Array]:
    (_, heads, width), size, slots = q.shape, tiles.size, rounded_up(top_k, LANES)
    table, lengths = as_scalar_rows(pages.table, _KEYS // pages.piece), tiles.spread(lengths)
    most = rounded_up(pages.table.shape[1] * pages.piece, SQUARE)
    by_tile = [
        Blocked(
            tiles.spread(x).reshape(len(tiles), size * heads, -1),
            (None, size * heads, last),
            lambda t, *_: (t, 0, 0),
        )
        for x, last in ((q, width), (weights.astype(jnp.float32), 1))
    ]
    listed = jax.ShapeDtypeStruct((len(tiles), size, 1, slots), jnp.int32)
    outs = launch(
        interpret,
        functools.partial(_kernel, top_k),
        (tiles.group, lengths.max(axis=1), lengths.ravel()),
        [
            Blocked(table, (None, *table.shape[1:]), lambda t, group, *_: (group[t], 0, 0), True),
            *by_tile,
            pages.rows,
        ],
        [Blocked(listed, (None, *listed.shape[1:]), lambda t, *_: (t, 0, 0, 0))] * results,
        [pltpu.VMEM((size, most // LANES, LANES), jnp.int32), *buffers_for(pages, _KEYS)],
        name="select",
        grid=(tiles.count,),
        products=lengths.size * most * (heads * width + slots * (4 * results - 3)),
        traffic=len(tiles) * most * width * pages.rows.dtype.itemsize
        + size_of(q, weights, [listed] * results),
    )
    return [out[:, :, 0, :top_k] for out in outs]


def _select(
    interpret: bool,
    q: Array,
    weights: Array,
    keys: Array,
    sequences: Sequences,
    *,
    top_k: int,
    pooling: Pooling,
    scored: bool,
) -> tuple[Array, ...]:
    fitting = _MAX_SCORES // rounded_up(max_rows(keys, sequences), SQUARE)
    pages = readable_pages(keys[:, :, None], sequences, pooling, len(q))
    if pages is None or not fitting:
        return xla.scored_select(dynamic_loop, q, weights, keys, sequences, top_k=top_k, pooling=pooling)
    lengths = pooling.last_complete(sequences.locate(len(q))[1]) + 1

    def of_tiles(tiles: Tiles, outs: list[Array]) -> list[Array]:
        found = _of_tiles(interpret, tiles, q, weights, lengths, pages, top_k, len(outs))
        return list(map(tiles.collect, found, outs))

    none, size = jnp.full((len(q), top_k), -1, jnp.int32), min(_MAX_TOKENS, fitting, len(q))
    ids, *ranks = over_sequences(sequences.boundaries, len(q), size, of_tiles, [none] * (1 + scored))
    return ids, *map(scores_of, ranks)


def select(*arguments: Any, **options: Any) -> Array:
    return _select(*arguments, scored=False, **options)[0]


scored_select = functools.partial(_select, scored=True)
