"""Latent attention in absorbed form, and the indexer that makes it sparse."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

import pallas_kernels as pk
from hla_jax.config import IndexerConfig, LatentAttentionConfig
from hla_jax.layers.step import CacheSize, Flow, Step, finite_rows
from hla_jax.layers.weights import weight


class LatentPages(NamedTuple):
    latents: Any
    """[pages, page_size, 1, latent_rank + shared_key_width]"""
    index_keys: Any
    """[pages, page_size, index width], or None without an indexer."""


class Indexer(nnx.Module):
    def __init__(self, config: IndexerConfig, width: int, query_rank: int) -> None:
        self.config = config
        channels = (config.head_width, None)
        self.query = weight((config.heads * config.head_width, None), (query_rank, "rank"))
        self.key = weight(channels, (width, "embed"))
        self.key_gain, self.key_bias = weight(channels), weight(channels)
        self.head_weights = weight((config.heads, None), (width, "embed"))

    def __call__(
        self,
        x: Float[Array, "tokens width"],
        query_latent: Float[Array, "tokens rank"],
        keys: Array,
        step: Step,
    ) -> tuple[Flow, Array]:
        q = step.project(query_latent, self.query).reshape(len(x), self.config.heads, -1)
        key = step.norm(step.project(x, self.key, jnp.float32), self.key_gain, self.config.eps, self.key_bias)
        # The model's constant factor on the scores cannot change their order, so it is left out.
        weights = step.project(x, self.head_weights, jnp.float32)
        keys = pk.write_rows(keys, key, step.sequences)
        ids = pk.select(q, weights, keys, step.sequences, top_k=self.config.top_k, backend=step.backend)
        return {"index_ids": ids, "finite": finite_rows(q, key, weights)}, keys


class LatentAttention(nnx.Module):
    """Keys and values are never expanded: their matrices act on the query and on the result."""

    def __init__(self, config: LatentAttentionConfig, width: int, eps: float) -> None:
        self.config = config
        embed, heads, latent = (width, "embed"), (config.heads, "heads"), (config.latent_rank, "rank")
        queries = (config.heads * (config.key_width + config.shared_key_width), "heads")
        values = (config.heads * config.value_width, "heads")
        if config.query_rank:
            rank = (config.query_rank, "rank")
            self.query_down, self.query_gain = weight(rank, embed), weight(rank)
            self.query_up = weight(queries, rank)
        else:
            self.query = weight(queries, embed)
        self.latent_down = weight((config.latent_rank + config.shared_key_width, "rank"), embed)
        self.latent_gain = weight(latent)
        self.key_up = weight(heads, latent, (config.key_width, None))
        self.value_up = weight(heads, (config.value_width, None), latent)
        if config.gated:
            self.gate = weight(values, embed)
        self.output = weight(embed, values)
        if config.indexer:
            self.indexer = Indexer(config.indexer, width, config.query_rank or width)

    def describe_cache(self, size: CacheSize) -> LatentPages:
        def pool(*row: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((size.pages, size.page_size, *row), size.dtype)

        config = self.config
        index_keys = pool(config.indexer.head_width) if config.indexer else None
        return LatentPages(pool(1, config.latent_rank + config.shared_key_width), index_keys)

    def project(
        self, x: Float[Array, "tokens width"], pages: LatentPages, step: Step
    ) -> tuple[Flow, LatentPages]:
        config = self.config
        if config.query_rank:
            query_latent = step.norm(step.project(x, self.query_down), self.query_gain, config.eps)
            q = step.project(query_latent, self.query_up)
        else:
            query_latent, q = x, step.project(x, self.query)
        own, shared = jnp.split(q.reshape(len(x), config.heads, -1), [config.key_width], axis=-1)
        flow = {"projected": jnp.concatenate([step.project(own, self.key_up), shared], axis=-1)}

        latent, shared_key = jnp.split(step.project(x, self.latent_down), [config.latent_rank], axis=-1)
        rows = jnp.concatenate([step.norm(latent, self.latent_gain, config.eps), shared_key], axis=-1)
        pages = pages._replace(latents=pk.write_rows(pages.latents, rows[:, None], step.sequences))
        if not config.indexer:
            return flow, pages
        selection, index_keys = self.indexer(x, query_latent, pages.index_keys, step)
        return flow | selection, pages._replace(index_keys=index_keys)

    def attend(
        self, flow: Flow, pages: LatentPages, step: Step
    ) -> tuple[Float[Array, "tokens width"], LatentPages]:
        config = self.config
        latents = pk.attention(
            flow["projected"],
            pages.latents,
            step.sequences,
            scale=(config.key_width + config.shared_key_width) ** -0.5,
            values=(0, config.latent_rank),
            selected=flow.get("index_ids"),
            backend=step.backend,
        )
        out = step.project(latents, self.value_up).reshape(len(latents), -1)
        if config.gated:
            gate = jax.nn.sigmoid(step.project(flow["attn_in"], self.gate, jnp.float32))
            out = (out * gate).astype(out.dtype)
        return step.project(out, self.output, jnp.float32), pages
