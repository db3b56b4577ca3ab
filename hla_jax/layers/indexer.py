"""The indexer, which chooses the tokens that sparse attention reads."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.config import IndexerConfig, KeyPoolConfig
from hla_jax.layers import blocks
from hla_jax.layers.cache_size import CacheSize
from hla_jax.layers.rounding import ordered_sum
from hla_jax.layers.step import Flow, Step, finite_rows
from hla_jax.layers.weights import stored, weight


class IndexCache(NamedTuple):
    keys: Any
    """[pages, rows, width]: a row for each token, or for each finished group."""
    unfinished: Any
    """[slots, group - 1, 2 * width]: the last tokens' keys and gates. None without pooling."""
    summaries: Any = None
    """[pages, blocks, 2 * width]: a row for each finished block. None unless selection is block-first."""


class Indexer(nnx.Module):
    def __init__(self, config: IndexerConfig, width: int, query_rank: int) -> None:
        self.config = config
        channels, embed = (config.head_width, None), (width, "embed")
        self.query = weight((config.heads * config.head_width, "joined"), (query_rank, "rank"))
        self.key = weight(channels, embed)
        self.key_gain, self.key_bias = weight(channels), weight(channels)
        self.head_weights = weight((config.heads, None), embed)
        if config.pool:
            self.pool_gate, self.pool_bias = (
                weight(channels, embed),
                weight((config.pool.tokens, None), channels),
            )

    def _pooling(self, page_size: int) -> pk.Pooling:
        return pk.Pooling(self.config.pool.tokens if self.config.pool else 1, page_size)

    def describe_cache(self, size: CacheSize) -> IndexCache:
        width, pooling = self.config.head_width, self._pooling(size.page_size)
        keys = size.pool(width, tokens_per_row=pooling.tokens)
        unfinished = size.state(pooling.tokens - 1, 2 * width) if self.config.pool else None
        by_block = self.config.blocks
        return IndexCache(keys, unfinished, by_block and size.pool(2 * width, tokens_per_row=by_block.tokens))

    def __call__(
        self,
        x: Float[Array, "tokens width"],
        query_latent: Float[Array, "tokens rank"],
        cache: IndexCache,
        page_size: int,
        step: Step,
    ) -> tuple[Flow, IndexCache]:
        config, pooling, (keys, unfinished, summaries) = self.config, self._pooling(page_size), cache
        key = step.norm(step.project(x, self.key, jnp.float32), self.key_gain, config.eps, self.key_bias)
        if config.pool:
            both = jnp.concatenate([key, step.project(x, self.pool_gate, jnp.float32)], axis=-1)
            group, unfinished = step.windows(both, unfinished)
            key = self._pooled(group)
        # The model's constant factor on the scores cannot change their order, so it is left out.
        weights = step.project(x, self.head_weights, jnp.float32)
        keys = step.write_rows(keys, key, pooling)
        top_k, whole = config.top_k // pooling.tokens, config.blocks and config.blocks.attended_whole
        if config.blocks:
            q = lax.stop_gradient(step.project(query_latent, self.query)).reshape(*weights.shape, -1)
            summaries = blocks.with_new_summaries(config.blocks, summaries, keys, len(x), step)
            kept = blocks.kept_blocks(config.blocks, q, weights, summaries, step)
            inside = q, weights, (keys, summaries), top_k, pooling.tokens, step
            ids = (
                blocks.tokens_in(config.blocks, kept, step)
                if whole
                else blocks.select_inside(config.blocks, kept, *inside)
            )
        else:
            ids, q = step.select(query_latent, self.query, weights, keys, top_k, pooling)
        if config.pool and not whole:
            ids = _tokens_of(ids, step.sequences.locate(len(x))[1], config.pool, config.most_selected)
        flow = {"index_ids": ids, "finite": finite_rows(q, key, weights)}
        flow |= {"index_queries": q, "index_weights": weights, "index_keys": key}  # to judge near ties
        return flow | ({"shared_ids": ids} if config.shared else {}), IndexCache(keys, unfinished, summaries)

    def _pooled(self, group: list[Array]) -> Float[Array, "tokens width"]:
        """For each token, the key of the group that would end with it: a softmax average per channel."""
        keys, gates = jnp.split(jnp.stack(group), 2, axis=-1)
        gates += stored(self.pool_bias)[:, None]
        shares = jnp.exp(gates - gates.max(axis=0))
        return ordered_sum(shares * keys, 0)[0] / ordered_sum(shares, 0)[0]


def _tokens_of(
    groups: Int[Array, "tokens picks"], positions: Int[Array, " tokens"], pool: KeyPoolConfig, width: int
) -> Int[Array, "tokens width"]:
    """The selected groups' positions, then those of the unfinished one. Ascending, padded with -1."""
    place, own = jnp.arange(width), positions[:, None]
    finished = (own + 1) // pool.tokens
    taken = (groups >= 0).sum(axis=1, keepdims=True) * pool.tokens
    in_groups = (
        groups[:, jnp.minimum(place // pool.tokens, groups.shape[1] - 1)] * pool.tokens + place % pool.tokens
    )
    in_tail = finished * pool.tokens + place - taken
    return jnp.where(place < taken, in_groups, jnp.where(pool.selects_tail & (in_tail <= own), in_tail, -1))
