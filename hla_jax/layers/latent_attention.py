"""Latent attention in absorbed form, dense or sparse."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from hla_jax.config import LatentAttentionConfig
from hla_jax.layers import hot_rows
from hla_jax.layers.cache_size import CacheSize
from hla_jax.layers.indexer import Indexer
from hla_jax.layers.step import Flow, Step
from hla_jax.layers.weights import weight


class LatentPages(NamedTuple):
    latents: Any
    """[pages, page_size, 1, latent_rank + shared_key_width], and on a TPU some zeros more. Or `HotRows`."""
    index: Any
    """The indexer's cache, or None."""


def selection_in(flow: Flow, config: Any) -> Array | None:
    """The positions that a mixer attends to. None if it is dense."""
    return flow["shared_ids"] if getattr(config, "reuses_selection", False) else flow.get("index_ids")


class LatentAttention(nnx.Module):
    """Keys and values are never expanded: their matrices act on the query and on the result."""

    def __init__(self, config: LatentAttentionConfig, width: int, eps: float) -> None:
        self.config = config
        embed, heads, latent = (width, "embed"), (config.heads, "heads"), (config.latent_rank, "rank")
        queries = (config.heads * (config.key_width + config.shared_key_width), "heads")
        values = (config.heads * config.value_width, "heads")
        if config.query_rank:
            rank = (config.query_rank, "rank")
            self.query_down, self.query_gain = weight((config.query_rank, "joined"), embed), weight(rank)
            self.query_up = weight(queries, rank)
        else:
            self.query = weight(queries, embed)
        self.latent_down = weight((config.latent_rank + config.shared_key_width, "joined"), embed)
        self.latent_gain = weight(latent)
        self.key_up = weight(heads, latent, (config.key_width, None))
        self.value_up = weight(heads, (config.value_width, None), latent)
        if config.gated:
            self.gate = weight(values, embed)
        self.output = weight(embed, values)
        if config.indexer:
            self.indexer = Indexer(config.indexer, width, config.query_rank or width)

    def describe_cache(self, size: CacheSize) -> LatentPages:
        config = self.config
        index = self.indexer.describe_cache(size) if config.indexer else None
        row = config.latent_rank + config.shared_key_width
        return LatentPages(hot_rows.describe_rows(size, 1, row + -row % size.lanes), index)

    def project(
        self, x: Float[Array, "tokens width"], pages: LatentPages, step: Step
    ) -> tuple[Flow, LatentPages]:
        config = self.config
        if config.query_rank:
            query_latent = step.norm(step.project(x, self.query_down), self.query_gain, config.eps)
            q = step.project(query_latent, self.query_up)
        else:
            query_latent, q = x, step.project(x, self.query)
        q = q.reshape(len(x), -1, config.key_width + config.shared_key_width)
        own, shared = jnp.split(q, [config.key_width], axis=-1)
        flow = {"projected": jnp.concatenate([step.project(own, self.key_up), shared], axis=-1)}

        latent, shared_key = jnp.split(step.project(x, self.latent_down), [config.latent_rank], axis=-1)
        rows = jnp.concatenate([step.norm(latent, self.latent_gain, config.eps), shared_key], axis=-1)
        _, page_size, _, width = jax.tree.leaves(pages.latents)[0].shape
        rows = jnp.pad(rows, [(0, 0), (0, width - rows.shape[-1])])
        new, latents = hot_rows.with_rows(pages.latents, rows[:, None], False, step)
        flow, pages = flow | new, pages._replace(latents=latents)
        if not config.indexer:
            return flow, pages
        selection, index = self.indexer(x, query_latent, pages.index, page_size, step)
        return flow | selection, pages._replace(index=index)

    def read(self, flow: Flow, pages: LatentPages, step: Step) -> Flow:
        return hot_rows.one_pass(flow["projected"], pages.latents, flow, step, **self._softmax)

    @property
    def _softmax(self) -> dict[str, Any]:
        config = self.config
        return {
            "scale": (config.key_width + config.shared_key_width) ** -0.5,
            "values": (0, config.latent_rank),
        }

    def attend(
        self, flow: Flow, pages: LatentPages, step: Step
    ) -> tuple[Float[Array, "tokens width"], LatentPages]:
        config = self.config
        options = self._softmax | {"selected": selection_in(flow, config)}
        if config.indexer and config.indexer.blocks and config.indexer.blocks.attended_whole:
            options["runs"] = config.indexer.blocks.tokens
        latents = hot_rows.attention(flow["projected"], pages.latents, flow, step, **options)
        out = step.project(latents, self.value_up).reshape(len(latents), -1)
        if config.gated:
            gate = jax.nn.sigmoid(step.project(flow["attn_in"], self.gate, jnp.float32))
            out = (out * gate).astype(out.dtype)
        return step.project(out, self.output, jnp.float32), pages
