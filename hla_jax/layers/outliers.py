"""Block summaries that are a few of the block's own keys: those farthest from its mean.

A query's best keys lie at the edge of the cloud, so these stand for the block with their true scores.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.config import BlockConfig
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.block_pages import block_places, keys_by_block
from pallas_kernels.arithmetic import pairwise_sum, rounded
from pallas_kernels.pages import Pool, in_float32


def outliers_of(keys: Float[Array, "blocks rows width"], count: int) -> Float[Array, "blocks count width"]:
    """Returns the keys farthest from their block's mean, the farthest first. Ties go to the earlier key."""
    offsets = rounded(keys * keys.shape[1]) - pairwise_sum(keys, 1)
    _, farthest = lax.top_k(pairwise_sum(offsets * offsets, 2)[..., 0], count)
    return jnp.take_along_axis(keys, farthest[..., None], axis=1, mode="clip")


def with_new_summaries(
    config: BlockConfig, summaries: Pool, keys: Pool, rows: int, batch: ForwardBatch
) -> Pool:
    """Writes the outliers of the blocks that end in this step, which has `rows` tokens on this device.

    An unfinished block gets zeros. They are never scored, but a saved session holds some of them.
    """
    assert config.outliers
    sequences, count = batch.all_sequences, config.outliers
    by_block, per_page = keys_by_block(config, keys, summaries, batch)
    touched = _blocks_of(sequences, config.tokens)
    sequence, block = touched.locate(_most_blocks(config, rows, batch))
    members = by_block[block_places(sequences, sequence, jnp.maximum(block, 0), per_page)]
    made = outliers_of(batch.join_page_shards(in_float32(members)), count)
    finished = (block + 1) * config.tokens <= sequences.last_positions()[sequence] + 1
    made = jnp.where(finished[:, None, None], made, 0).reshape(-1, made.shape[2])
    written = touched._replace(boundaries=touched.boundaries * count, past=touched.past * count)
    return batch.with_sequences(written, len(made)).write_rows(summaries, made)


def kept_blocks(
    config: BlockConfig, q: Array, weights: Array, summaries: Pool, batch: ForwardBatch
) -> Int[Array, "tokens kept+1"]:
    """Lists the blocks of the `kept` best outliers in ascending order, and then the unfinished block.

    Where several are of one block, the latest finished blocks take the spare places.
    """
    assert config.outliers
    pooling = pk.Pooling(config.tokens, config.tokens * summaries.shape[1])
    stretched = batch.with_sequences(_stretched(config, len(q), batch))
    best = stretched.select(q, weights, summaries, config.kept, pooling) // config.outliers
    finished = (batch.positions(len(q))[:, None] + 1) // config.tokens
    is_new = best > jnp.pad(best[:, :-1], [(0, 0), (1, 0)], constant_values=-1)
    distinct = jnp.sort(jnp.where(is_new, best, finished), axis=1, stable=False)
    # Both lists ascend, so their minimum follows the first until the run of latest blocks covers the rest.
    latest = jnp.maximum(finished - config.kept, 0) + jnp.arange(config.kept)
    return jnp.concatenate([jnp.minimum(distinct, latest), finished], axis=1)


def _stretched(config: BlockConfig, rows: int, batch: ForwardBatch) -> pk.Sequences:
    """Cuts the sequences where blocks end, and moves each piece to `outliers` times its block's position.

    `select` then shows a token all the outliers of its finished blocks, and none of a later block's.
    """
    assert config.outliers
    sequences = batch.all_sequences
    pieces = _blocks_of(sequences._replace(past=sequences.past + 1), config.tokens)
    sequence, finished = pieces.locate(_most_blocks(config, rows, batch))
    past, end = sequences.past[sequence], sequences.boundaries[-1:]
    first = jnp.maximum(finished * config.tokens - 1, past)
    starts = jnp.where(finished < 0, end, sequences.boundaries[sequence] + first - past)
    moved = jnp.where(finished < 0, 0, first + finished * config.tokens * (config.outliers - 1))
    return pk.Sequences(
        jnp.concatenate([starts, end]), moved, sequences.slots[sequence], sequences.page_table[sequence]
    )


def _blocks_of(sequences: pk.Sequences, size: int) -> pk.Sequences:
    """Returns sequences with one row for each block of `size` that holds any of their tokens."""
    first, last = sequences.past // size, sequences.last_positions() // size
    counts = jnp.where(jnp.diff(sequences.boundaries) > 0, last + 1 - first, 0)
    return sequences._replace(boundaries=jnp.pad(jnp.cumsum(counts), (1, 0)), past=first)


def _most_blocks(config: BlockConfig, rows: int, batch: ForwardBatch) -> int:
    """Bounds the rows of `_blocks_of`: each sequence may have a part of a block at either end."""
    tokens = rows * batch.token_shards
    return min(tokens, tokens // config.tokens + 2 * len(batch.all_sequences.past))
