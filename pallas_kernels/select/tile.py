"""Selection as tile kernels: scores into a scratch array of bounded size, then top-k.

When a step's scores do not fit the scratch, its tokens are processed in several waves.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.loops import dynamic_loop
from pallas_kernels.matmul import tile as products
from pallas_kernels.matmul.formats import quantized
from pallas_kernels.pages import Pooling, max_rows
from pallas_kernels.select import tile_top_k, xla
from pallas_kernels.select.reference import without_scores
from pallas_kernels.select.tile_scores import Keys, project, score
from pallas_kernels.sequences import Sequences
from pallas_kernels.tiles.access import Index, Ref, are_in_reach, await_stores, cdiv
from pallas_kernels.tiles.launch import Place, launch
from pallas_kernels.tiles.rows import RowTiles
from pallas_kernels.tiles.targets import MIN_TILE, Target

SCRATCH_SCORES = 1 << 26
_TOKENS = MIN_TILE
_MIN_STEPS = 4
_SMALL_WEIGHT = 1 << 19


def _select(
    target: Target,
    q: Array,
    projection: tuple[Array, Array] | None,
    weights: Array,
    keys: Array,
    sequences: Sequences,
    top_k: int,
    pooling: Pooling,
) -> tuple[Array, Array, Array]:
    """Returns positions, scores and `q`. Given `projection`, an input and a weight, the kernel fills `q`."""
    if not are_in_reach(keys):
        ids, scores = xla.scored_select(
            dynamic_loop, q, weights, keys, sequences, top_k=top_k, pooling=pooling
        )
        return ids, scores, q
    tokens, most, size = len(q), max_rows(keys, sequences), Keys.step_size(target, pooling)
    if not tokens:
        return jnp.zeros((0, top_k), jnp.int32), jnp.zeros((0, top_k), jnp.float32), q
    lengths = pooling.last_complete(sequences.locate(tokens)[1]) + 1
    room = max(most, min(tokens * most, SCRATCH_SCORES))
    together = 1 if tokens <= len(sequences.past) else target.index_queries
    splits = max(1, min(target.cores // -(-(room // most) // _TOKENS), most // (_MIN_STEPS * size)))
    # Each program repeats the projection, so it takes enough keys to outweigh that.
    least = _MIN_STEPS if projection is None else max(_MIN_STEPS, 8 * projection[0].shape[1] // size)

    def kernel(
        place: Place,
        tiles: RowTiles,
        given: Any,
        weights: Ref,
        pool: Ref,
        layout: Any,
        out: Ref,
        *projected: Ref,
    ) -> None:
        (page_table, places, lengths), (tile, split) = layout, place
        rows = tiles.spans(tile, _TOKENS)[0]
        reader, last = Keys(pool, page_table, pooling, tiles.group[tile], size), rows.start + rows.real - 1
        steps = reader.steps(lengths[jnp.maximum(last, 0)])
        each = jnp.maximum(cdiv(steps, splits), least)
        rows = rows.only_if((split == 0) | (split * each < steps))
        if projected:
            project(target, given[0], given[1], projected[0], rows)
            await_stores(target)

        @pl.loop(0, cdiv(rows.real, together))
        def one_group(group: Index) -> None:
            members = [rows.start + group * together + n for n in range(together)]
            real = [jnp.minimum(row, last) for row in members]
            few = [
                (row, places[row], jnp.where(at <= last, lengths[row], 0))
                for at, row in zip(members, real, strict=True)
            ]
            length = lengths[real[-1]]
            own = split * each, jnp.minimum((split + 1) * each, reader.steps(length))
            score(reader, projected[0] if projected else given, weights, few, own, length, out)

    stride = jnp.maximum(lengths.max(), 1)
    per_wave, row = jnp.minimum(room // stride, tokens), jnp.arange(tokens)

    def wave(number: Index, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (ids, highest, q), first = carry, number * per_wave
        inside = (first <= row) & (row < first + per_wave)
        places, needed = jnp.where(inside, row - first, 0) * stride, jnp.where(inside, lengths, 0)
        tiles = RowTiles.of_groups(jnp.clip(sequences.boundaries, first, first + per_wave), tokens, _TOKENS)
        scores, *projected = launch(
            target,
            kernel,
            (tiles, projection or q, weights, keys, (sequences.page_table, places, needed)),
            [jax.ShapeDtypeStruct((room,), jnp.float32), *([q] if projection else [])],
            name="projected_scores" if projection else "scores",
            grid=(len(tiles.start), splits),
            tile={"tokens": together, "heads": q.shape[1], "keys": size},
        )
        best = tile_top_k.top_k(target, scores, places, needed, most, top_k)
        highest = jnp.where(best < 0, highest, scores[places[:, None] + jnp.maximum(best, 0)])
        return jnp.maximum(ids, best), highest, [q, *projected][-1]

    start = jnp.full((tokens, top_k), -1, jnp.int32), jnp.zeros((tokens, top_k), jnp.float32), q
    if tokens * most <= room:
        return wave(0, start)
    return lax.fori_loop(0, -(-sequences.boundaries[-1] // per_wave), wave, start)


def scored_select(
    target: Target,
    q: Array,
    weights: Array,
    keys: Array,
    sequences: Sequences,
    *,
    top_k: int,
    pooling: Pooling,
) -> tuple[Array, Array]:
    return _select(target, q, None, weights, keys, sequences, top_k, pooling)[:2]


select = without_scores(scored_select)


def project_and_select(
    target: Target,
    x: Array,
    projection: Any,
    weights: Array,
    keys: Array,
    sequences: Sequences,
    *,
    top_k: int,
    pooling: Pooling,
) -> tuple[Array, Array]:
    shape, rest = (*weights.shape, keys.shape[2]), (weights, keys, sequences, top_k, pooling)
    # With few tokens, a few cores would each read the whole weight while the others wait.
    can_fuse = are_in_reach(keys) and not quantized(projection)
    if not can_fuse or (projection.size > _SMALL_WEIGHT and 2 * len(x) < target.cores * _TOKENS):
        q = products.matmul(target, x, projection, sequences.boundaries[-1])
        return _select(target, q.astype(x.dtype).reshape(shape), None, *rest)[::2]
    return _select(target, jnp.zeros(shape, x.dtype), (x, projection.reshape(*shape[1:], -1)), *rest)[::2]
