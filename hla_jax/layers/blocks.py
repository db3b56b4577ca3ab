"""Block-first selection: one summary for each block of index keys, and the indexer inside the best blocks.

Both stages are the `select` operator, so they run wherever it does. A summary is the keys' bounding
box, or a few of the keys themselves; see `outliers`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.config import BlockConfig, IndexerConfig
from hla_jax.layers import outliers
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.block_pages import block_places, keys_by_block
from hla_jax.layers.cache_spec import CacheSpec
from pallas_kernels.arithmetic import ordered_sum, rounded
from pallas_kernels.pages import Pool, in_float32

_TINY = 1e-30


def select(
    config: IndexerConfig, q: Array, weights: Array, keys: Pool, summaries: Pool, batch: ForwardBatch
) -> tuple[Int[Array, "tokens picks"], Pool]:
    """Returns each token's selection within its best blocks, and the summaries with the new blocks added."""
    assert config.blocks
    if config.blocks.outliers:
        summaries = outliers.with_new_summaries(config.blocks, summaries, keys, len(q), batch)
        kept = outliers.kept_blocks(config.blocks, q, weights, summaries, batch)
    else:
        summaries = with_new_summaries(config.blocks, summaries, keys, len(q), batch)
        kept = kept_blocks(config.blocks, q, weights, summaries, batch)
    if config.blocks.attended_whole:
        return tokens_in(config.blocks, kept, batch), summaries
    group = config.tokens_per_key
    ids = select_inside(
        config.blocks, kept, q, weights, (keys, summaries), config.top_k // group, group, batch
    )
    return ids, summaries


def describe_summaries(config: BlockConfig, width: int, spec: CacheSpec) -> Any:
    """Declares the pool of summaries, for keys of this width."""
    if config.outliers:
        return spec.pool(width, tokens_per_row=config.tokens // config.outliers)
    return spec.pool(2 * width, tokens_per_row=config.tokens)


def summary_of(keys: Float[Array, "*blocks rows width"]) -> Float[Array, "*blocks 2*width"]:
    """Returns the keys' bounding box. A mean would hide the one key that matters among its neighbours."""
    return jnp.concatenate([keys, -keys], axis=-1).max(axis=-2)


def bounding_queries(
    q: Float[Array, "tokens heads width"], weights: Float[Array, "tokens heads"]
) -> tuple[Float[Array, "tokens heads 2*width"], Float[Array, "tokens heads"]]:
    """Returns queries and weights whose score for a summary is at least that of any key in its block.

    Heads of negative weight are shared out among the others, so that they still tighten the bound.
    """
    positive = jax.nn.relu(weights)
    negative = ordered_sum((weights - positive)[..., None] * q, 1)
    folded = q + rounded(negative / jnp.maximum(ordered_sum(positive, 1), _TINY)[..., None])
    folded = jnp.where(positive[..., None] > 0, folded, 0)
    return jax.nn.relu(jnp.concatenate([folded, -folded], axis=-1)).astype(q.dtype), positive


def with_new_summaries(
    config: BlockConfig, summaries: Pool, keys: Pool, rows: int, batch: ForwardBatch
) -> Pool:
    """Adds the summaries of the blocks that end in this step, which has `rows` tokens on this device."""
    sequences, tokens = batch.all_sequences, rows * batch.token_shards
    by_block, per_page = keys_by_block(config, keys, summaries, batch)
    first, last = sequences.past // config.tokens, (sequences.last_positions() + 1) // config.tokens
    boundaries = ((last - first) * (jnp.arange(len(first) + 1)[:, None] > jnp.arange(len(first)))).sum(axis=1)
    ending = sequences._replace(boundaries=boundaries, past=first)
    sequence, block = ending.locate(min(tokens, tokens // config.tokens + len(first)))
    members = by_block[block_places(sequences, sequence, jnp.maximum(block, 0), per_page)]
    made = batch.max_over_page_shards(summary_of(in_float32(members)))
    return batch.with_sequences(ending, len(made)).write_rows(summaries, made)


def kept_blocks(
    config: BlockConfig, q: Array, weights: Array, summaries: Pool, batch: ForwardBatch
) -> Int[Array, "tokens kept+1"]:
    """Lists the best finished blocks in ascending order, and fills the rest with the unfinished one."""
    pooling = pk.Pooling(config.tokens, config.tokens * summaries.shape[1])
    finished = _seen(len(q), batch) // config.tokens
    best = batch.select(*bounding_queries(q, weights), summaries, config.kept, pooling)
    best = jnp.pad(best, [(0, 0), (0, 1)], constant_values=-1)
    return jnp.where(best < 0, finished[:, None], best)


def tokens_in(config: BlockConfig, blocks: Array, batch: ForwardBatch) -> Int[Array, "tokens picks"]:
    """Lists the positions in its blocks that each token can see, ascending and padded with -1."""
    positions = (blocks[..., None] * config.tokens + jnp.arange(config.tokens)).reshape(len(blocks), -1)
    return jnp.where(
        jnp.arange(positions.shape[1]) < _seen_inside(config, len(blocks), batch)[:, None], positions, -1
    )


def select_inside(
    config: BlockConfig,
    blocks: Array,
    q: Array,
    weights: Array,
    pools: tuple[Pool, Pool],
    top_k: int,
    group: int,
    batch: ForwardBatch,
) -> Int[Array, "tokens top_k"]:
    """Selects inside `blocks`. The `pools` are the keys, one for each `group` of tokens, and the summaries.

    Each token becomes a sequence of its own, whose pages are its blocks.
    """
    sequences, (by_block, per_page) = batch.all_sequences, keys_by_block(config, *pools, batch)
    of_all, seen = batch.all_tokens(blocks), batch.all_tokens(_seen_inside(config, len(q), batch))
    each = jnp.arange(len(of_all) + 1, dtype=jnp.int32)
    table = block_places(sequences, sequences.locate(len(of_all))[0][:, None], of_all, per_page)
    alone = pk.Sequences(
        jnp.minimum(each, sequences.boundaries[-1]), jnp.maximum(seen - 1, 0), each[1:], table
    )
    best = batch.with_sequences(alone).select(q, weights, by_block, top_k, pk.Pooling(group, config.tokens))
    rows = config.tokens // group
    chosen = jnp.take_along_axis(blocks, jnp.maximum(best, 0) // rows, axis=1, mode="clip")
    return jnp.where(best < 0, -1, chosen * rows + best % rows)


def _seen(tokens: int, batch: ForwardBatch) -> Int[Array, " tokens"]:
    return batch.positions(tokens) + 1


def _seen_inside(config: BlockConfig, tokens: int, batch: ForwardBatch) -> Int[Array, " tokens"]:
    seen = _seen(tokens, batch)
    return jnp.minimum(seen // config.tokens, config.kept) * config.tokens + seen % config.tokens
