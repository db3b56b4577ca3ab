"""Multi-head latent attention (MLA) in absorbed form: dense, or sparse with a DSA indexer."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hla_jax.config import LatentAttentionConfig
from hla_jax.layers.batch import ForwardBatch, Projection
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.cost import FLOAT_BYTES, MixerCost, StepShape, Work, attention_bytes_sent, ring_share
from hla_jax.layers.derived_points import hooked_selection, show_attention
from hla_jax.layers.hooks import Hooks, no_hooks
from hla_jax.layers.indexer import IndexCache, Indexer
from hla_jax.layers.mixer import Mixer
from hla_jax.layers.registry import implements
from hla_jax.layers.weights import weight
from pallas_kernels.pages import Pool

_SCORES_HELD = {"gpu": 1 << 26, "ascend": 1 << 26}  # other backends keep only the best, or keep them on chip


class LatentCache(NamedTuple):
    latents: Pool
    """The KV cache, `[pages, page_size, 1, latent_rank + shared_key_width]`."""
    indexer: IndexCache | None
    """Without it, the layer's own indexer does not run, and attention reads the batch's shared selection."""


@implements(LatentAttentionConfig)
class LatentAttention(Mixer):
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

    def __call__(
        self,
        x: Float[Array, "tokens width"],
        cache: LatentCache,
        batch: ForwardBatch,
        hooks: Hooks = no_hooks,
    ) -> tuple[Float[Array, "tokens width"], LatentCache]:
        config, tokens, (latents, index) = self.config, len(x), cache

        q, latent, *gate = batch.linears(
            x,
            Projection(self.query_down if config.query_rank else self.query),
            Projection(self.latent_down),
            *([Projection(self.gate, jnp.float32)] if config.gated else []),
        )

        # c_q = RMSNorm(q_a_proj x);  [qN ; qR] = q_b_proj c_q
        c_q = x
        if config.query_rank:
            c_q = batch.rms_norm(q, self.query_gain, config.eps)
            q = batch.linear(c_q, self.query_up)
        q = q.reshape(tokens, -1, config.key_width + config.shared_key_width)
        q_nope, q_rope = batch.split_channels(q, config.key_width)

        # [a ; r] = kv_a_proj_with_mqa x;  c = RMSNorm(a). Only [c ; r] is cached.
        a, r = batch.split_channels(latent, config.latent_rank)
        c = batch.rms_norm(a, self.latent_gain, config.eps)
        rows = hooks("kv_rows", batch.join_channels(c, r)[:, None])

        reuses_selection = config.reuses_selection or (config.indexer and not index)
        selected, block = batch.shared_selection if reuses_selection else None, 1
        if selected is not None and hooks.wants("index_ids"):
            selected = hooked_selection(hooks, batch, selected)
        if config.indexer and index:
            selected, index = self.indexer(x, c_q, index, latents.shape[1], batch, hooks)
            block = 1 if hooks.wants("index_ids") else config.indexer.attended_block
            if config.indexer.shared:
                batch.shared_selection = selected

        # score = (qN kN + qR r) * scale, where qN kN = (key_up qN) c, and v = value_up c
        q = hooks.by_head("queries", batch.join_channels(batch.linear(q_nope, self.key_up), q_rope))
        if hooks.wants("attention_weights"):
            show_attention(hooks, batch, q, rows, latents, config.scale, selected)
        mixed, latents = batch.paged_attention(
            q,
            rows,
            latents,
            scale=config.scale,
            values=(0, config.latent_rank),
            selected=selected,
            block=block,
        )
        out = batch.linear(mixed, self.value_up).reshape(tokens, -1)

        # out = o_proj (out * sigmoid(g_proj x))
        if config.gated:
            out = batch.gated_sum(out, gate[0])
        out = hooks.by_head("head_out", out.reshape(tokens, -1, config.value_width))
        return batch.linear(out.reshape(tokens, -1), self.output, jnp.float32), LatentCache(latents, index)

    def describe_cache(self, spec: CacheSpec) -> LatentCache:
        row = self.config.latent_rank + self.config.shared_key_width
        index = self.indexer.describe_cache(spec) if self.config.indexer else None
        return LatentCache(spec.kv_pool(1, spec.in_whole_lanes(row), split=self.config.latent_rank), index)

    class Cost(MixerCost):
        def per_token(self, visible: np.ndarray) -> Work:
            config, attended, scanned, scoring = self.config, visible, 0, 0
            if indexer := config.indexer:
                attended = np.minimum(visible, indexer.top_k)
                scanned = (visible > attended) * (visible // indexer.tokens_per_key) * indexer.head_width
                scoring = scanned * indexer.heads
            row = config.latent_rank + config.shared_key_width
            return Work(
                attended * config.heads * (row + config.latent_rank), attended * row, scoring, scanned
            )

        def on_device(self, step: StepShape, work: Work, itemsize: int) -> tuple[Any, Any]:
            devices = step.degrees.rank_devices
            products = work.mixing / devices + work.scoring / (devices if step.split else step.page_shards)
            return products, itemsize * (work.read + work.scanned) / step.page_shards

        def bytes_sent(self, step: StepShape, itemsize: int) -> float:
            config, rank, shards = self.config, self.config.latent_rank, step.page_shards
            row = rank + config.shared_key_width
            gathered, merged = row * itemsize, 0.0  # for each token, among token shards and among page shards
            if indexer := config.indexer:
                gathered += indexer.heads * indexer.head_width * itemsize + indexer.top_k * FLOAT_BYTES
                picks = FLOAT_BYTES * indexer.top_k / indexer.tokens_per_key
                # A candidate is a score and a position. The best are then gathered.
                merged = picks * (2 * shards if step.tokens % shards else 2 + step.rows / step.tokens)
                merged *= shards / step.degrees.rank_devices if step.split else 1
            per_token = step.split * ring_share(step.token_shards) * gathered + ring_share(shards) * merged
            return attention_bytes_sent(step, config.heads, row, rank, itemsize) + step.tokens * per_token

        def working_bytes(self, step: StepShape, backend: str, itemsize: int) -> float:
            config, rank, shards = self.config, self.config.latent_rank, step.page_shards
            per_head = (2 * rank + config.shared_key_width) * itemsize + (shards > 1) * rank * FLOAT_BYTES
            attending = step.tokens * (config.heads // step.degrees.attn_tp) * step.head_gathers * per_head
            if not config.indexer:
                return attending
            candidates = step.tokens * config.indexer.top_k * (shards if step.tokens % shards else 1)
            scores = min(_SCORES_HELD.get(backend, 0), step.tokens * step.cache_tokens / shards)
            return attending + (candidates * (4 if shards > 1 else 1) + scores) * FLOAT_BYTES
