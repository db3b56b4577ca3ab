"""The indexer of DeepSeek Sparse Attention (DSA), which selects the tokens that attention reads."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.config import IndexerConfig, KeyPoolConfig
from hla_jax.layers import blocks
from hla_jax.layers.batch import ForwardBatch, Projection
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.derived_points import hooked_selection, show_index_scores
from hla_jax.layers.hooks import Hooks, no_hooks
from hla_jax.layers.weights import operand, weight
from pallas_kernels.arithmetic import ordered_sum


class IndexCache(NamedTuple):
    keys: Any
    """[pages, rows, width]: a row for each token, or for each finished group."""
    unfinished: Any
    """[slots, group - 1, 2 * width]: the last tokens' keys and gates. None without pooling."""
    summaries: Any = None
    """[pages, rows, width]: each finished block's box or outliers. None unless selection is block-first."""


class Indexer(nnx.Module):
    def __init__(self, config: IndexerConfig, width: int, query_rank: int) -> None:
        self.config = config
        channels, embed = (config.head_width, None), (width, "embed")
        self.query = weight((config.heads * config.head_width, "joined"), (query_rank, "rank"))
        self.key = weight(channels, embed)
        self.key_gain, self.key_bias = weight(channels), weight(channels)
        self.head_weights = weight((config.heads, None), embed)
        if config.pool:
            self.pool_gate = weight(channels, embed)
            self.pool_bias = weight((config.pool.tokens, None), channels)

    def __call__(
        self,
        x: Float[Array, "tokens width"],
        c_q: Float[Array, "tokens rank"],
        cache: IndexCache,
        page_size: int,
        batch: ForwardBatch,
        hooks: Hooks = no_hooks,
    ) -> tuple[Int[Array, "tokens selected"], IndexCache]:
        """Returns each token's selected positions, ascending and padded with -1, and the cache."""
        config, (keys, unfinished, summaries) = self.config, cache
        pooling, top_k = pk.Pooling(config.tokens_per_key, page_size), config.top_k // config.tokens_per_key

        if is_distilled := hooks.wants("index_queries"):  # by the indexer's loss, which trains nothing else
            x, c_q = lax.stop_gradient((x, c_q))

        # kI = LayerNorm(wk x);  w = weights_proj x. A constant factor on w cannot change the selection.
        matrices = self.key, self.head_weights, *([self.pool_gate] if config.pool else [])
        k, w, *gate = batch.linears(x, *(Projection(matrix, jnp.float32) for matrix in matrices))
        k = batch.layer_norm(k, self.key_gain, self.key_bias, config.eps)
        if config.pool:
            group, unfinished = batch.windows(jnp.concatenate([k, *gate], axis=-1), unfinished)
            k = self._pooled(group)
        w, k = hooks("index_weights", w), hooks("index_keys", k)
        keys = batch.write_rows(keys, k, pooling)

        # qI = wq_b c_q;  the top-k of I(t, s) = sum over heads of w(t) max(0, qI(t) kI(s))
        if config.blocks:
            q = lax.stop_gradient(batch.linear(c_q, self.query)).reshape(*w.shape, -1)
            ids, summaries = blocks.select(config, q, w, keys, summaries, batch)
        else:
            ids, q = batch.project_and_select(c_q, self.query, w, keys, top_k, pooling)
        if is_distilled:  # selection has stopped the queries' gradient
            q = batch.linear(c_q, self.query).reshape(q.shape)
        hooks("index_queries", q)  # read-only, since one kernel may both project and select
        if hooks.wants("index_scores"):
            show_index_scores(hooks, batch, q, w, k, keys, config.tokens_per_key)
        if config.pool and not (config.blocks and config.blocks.attended_whole):
            ids = _tokens_of(ids, batch.positions(len(x)), config.pool, config.most_selected)
        return hooked_selection(hooks, batch, ids), IndexCache(keys, unfinished, summaries)

    def describe_cache(self, spec: CacheSpec) -> IndexCache:
        config, width = self.config, self.config.head_width
        return IndexCache(
            spec.pool(width, tokens_per_row=config.tokens_per_key),
            spec.state(config.pool.tokens - 1, 2 * width) if config.pool else None,
            blocks.describe_summaries(config.blocks, width, spec) if config.blocks else None,
        )

    def _pooled(self, group: list[Array]) -> Float[Array, "tokens width"]:
        """Returns the key of the group that would end with each token: a softmax average per channel."""
        keys, gates = jnp.split(jnp.stack(group), 2, axis=-1)
        gates += operand(self.pool_bias)[:, None]
        shares = jnp.exp(gates - gates.max(axis=0))
        return ordered_sum(shares * keys, 0)[0] / ordered_sum(shares, 0)[0]


def _tokens_of(
    groups: Int[Array, "tokens picks"], positions: Int[Array, " tokens"], pool: KeyPoolConfig, width: int
) -> Int[Array, "tokens width"]:
    """Lists the selected groups' positions and then the unfinished group's, padded with -1."""
    place, own = jnp.arange(width), positions[:, None]
    finished = (own + 1) // pool.tokens
    taken = (groups >= 0).sum(axis=1, keepdims=True) * pool.tokens
    in_groups = (
        groups[:, jnp.minimum(place // pool.tokens, groups.shape[1] - 1)] * pool.tokens + place % pool.tokens
    )
    in_tail = finished * pool.tokens + place - taken
    return jnp.where(place < taken, in_groups, jnp.where(pool.selects_tail & (in_tail <= own), in_tail, -1))
