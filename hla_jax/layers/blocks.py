"""Block-first selection: one summary for each block of index keys, and the indexer inside the best blocks.

Both stages are the `select` operator, so they run wherever it does.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.config import BlockConfig
from hla_jax.layers.rounding import ordered_sum, rounded
from hla_jax.layers.step import Step
from pallas_kernels.pages import in_float32

_TINY = 1e-30


def summary_of(keys: Float[Array, "*blocks rows width"]) -> Float[Array, "*blocks 2*width"]:
    """The box around the keys. A mean would hide the one key that matters among its neighbours."""
    return jnp.concatenate([keys, -keys], axis=-1).max(axis=-2)


def bounding_queries(
    q: Float[Array, "tokens heads width"], weights: Float[Array, "tokens heads"]
) -> tuple[Float[Array, "tokens heads 2*width"], Float[Array, "tokens heads"]]:
    """Queries and weights whose score for a summary is at least that of any key in its block.

    Heads of negative weight are shared out among the others, so that they still tighten the bound.
    """
    positive = jax.nn.relu(weights)
    negative = ordered_sum((weights - positive)[..., None] * q, 1)
    folded = q + rounded(negative / jnp.maximum(ordered_sum(positive, 1), _TINY)[..., None])
    folded = jnp.where(positive[..., None] > 0, folded, 0)
    return jax.nn.relu(jnp.concatenate([folded, -folded], axis=-1)).astype(q.dtype), positive


def with_new_summaries(config: BlockConfig, summaries: Array, keys: Array, rows: int, step: Step) -> Array:
    """Adds those of the blocks that end in this step, which has so many `rows` on this device."""
    sequences, tokens = step.all_sequences, step.all_rows(rows)
    by_block, per_page = _by_block(keys, summaries, step)
    first, last = sequences.past // config.tokens, (sequences.last_positions() + 1) // config.tokens
    boundaries = ((last - first) * (jnp.arange(len(first) + 1)[:, None] > jnp.arange(len(first)))).sum(axis=1)
    ending = sequences._replace(boundaries=boundaries, past=first)
    sequence, block = ending.locate(min(tokens, tokens // config.tokens + len(first)))
    members = by_block[_places(sequences, sequence, jnp.maximum(block, 0), per_page)]
    made = step.most_over_pages(summary_of(in_float32(members)))
    return step.of_sequences(ending, len(made)).write_rows(summaries, made)


def kept_blocks(
    config: BlockConfig, q: Array, weights: Array, summaries: Array, step: Step
) -> Int[Array, "tokens kept+1"]:
    """The best finished blocks, ascending, and then the unfinished one in every place that is left."""
    pooling = pk.Pooling(config.tokens, config.tokens * summaries.shape[1])
    finished = _seen(len(q), step) // config.tokens
    best = step.best_rows(*bounding_queries(q, weights), summaries, config.kept, pooling)
    best = jnp.pad(best, [(0, 0), (0, 1)], constant_values=-1)
    return jnp.where(best < 0, finished[:, None], best)


def tokens_in(config: BlockConfig, blocks: Array, step: Step) -> Int[Array, "tokens picks"]:
    """All that each token sees of its blocks. Ascending, padded with -1."""
    positions = (blocks[..., None] * config.tokens + jnp.arange(config.tokens)).reshape(len(blocks), -1)
    return jnp.where(
        jnp.arange(positions.shape[1]) < _seen_inside(config, len(blocks), step)[:, None], positions, -1
    )


def select_inside(
    config: BlockConfig,
    blocks: Array,
    q: Array,
    weights: Array,
    pools: tuple[Array, Array],
    top_k: int,
    group: int,
    step: Step,
) -> Int[Array, "tokens top_k"]:
    """As `select`. The `pools` are the keys, one for each `group` of tokens, and the summaries.

    Each token becomes a sequence of its own, whose pages are its blocks.
    """
    sequences, (by_block, per_page) = step.all_sequences, _by_block(*pools, step)
    of_all, seen = step.all_tokens(blocks), step.all_tokens(_seen_inside(config, len(q), step))
    each = jnp.arange(len(of_all) + 1, dtype=jnp.int32)
    table = _places(sequences, sequences.locate(len(of_all))[0][:, None], of_all, per_page)
    alone = pk.Sequences(
        jnp.minimum(each, sequences.boundaries[-1]), jnp.maximum(seen - 1, 0), each[1:], table
    )
    best = step.of_sequences(alone).best_rows(q, weights, by_block, top_k, pk.Pooling(group, config.tokens))
    rows = config.tokens // group
    chosen = jnp.take_along_axis(blocks, jnp.maximum(best, 0) // rows, axis=1, mode="clip")
    return jnp.where(best < 0, -1, chosen * rows + best % rows)


def _seen(tokens: int, step: Step) -> Int[Array, " tokens"]:
    return step.sequences.locate(tokens)[1] + 1


def _seen_inside(config: BlockConfig, tokens: int, step: Step) -> Int[Array, " tokens"]:
    seen = _seen(tokens, step)
    return jnp.minimum(seen // config.tokens, config.kept) * config.tokens + seen % config.tokens


def _by_block(keys: Array, summaries: Array, step: Step) -> tuple[Array, int]:
    """The pool with a block for a page, and how many of those an ordinary page has."""
    per_page = summaries.shape[1] * step.page_holders
    return keys.reshape(len(keys) * per_page, -1, keys.shape[2]), per_page


def _places(sequences: pk.Sequences, sequence: Array, block: Array, per_page: int) -> Array:
    nth = jnp.minimum(block // per_page, sequences.page_table.shape[1] - 1)
    return sequences.page_table[sequence, nth] * per_page + block % per_page
