"""Block drafts, DFlash and DSpark: a small dense decoder that proposes a whole block in one pass.

Its context is the target's hidden states at a few layers, the taps. Its input is the anchor and then masks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from hla_jax.config import ModelConfig
from hla_jax.layers.attention import Attention
from hla_jax.layers.batch import ForwardBatch, Projection
from hla_jax.layers.block_draft_cache import BlockAttentionConfig, Context, Heads, PagedContext, RingContext
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.draft_model import Choose, DraftModel, Target
from hla_jax.layers.feed_forward import Mlp
from hla_jax.layers.hooks import Hooks, no_hooks
from hla_jax.layers.layer import Layer, run_layers
from hla_jax.layers.mixer import Cache
from hla_jax.layers.residuals import PlainPort
from hla_jax.layers.stream import ResidualStream
from hla_jax.layers.weights import weight
from pallas_kernels.arithmetic import ordered_sum
from pallas_kernels.lookup import look_up
from pallas_kernels.residual import gated_sum


@dataclass(frozen=True, kw_only=True)
class BlockDraftConfig:
    decoder: ModelConfig
    """The draft's own layers, each with a `BlockAttentionConfig`. The other sizes are the target's."""
    hook_points: tuple[str, ...]
    """The taps, in the order in which they are joined."""
    block_size: int
    """The rows of a block, with the anchor's."""
    mask_token: int
    sample_from_anchor: bool = False
    """Whether each row predicts the next position. Otherwise it predicts its own, and the first is unused."""
    markov_rank: int = 0
    """The rank of DSpark's Markov head, which biases a token's logits by the token before it."""
    confidence_inputs: int = 0
    """The input width of DSpark's confidence head, if there is one."""

    @property
    def unused_rows(self) -> int:
        """The rows at the start of a block that predict nothing."""
        return 0 if self.sample_from_anchor else 1


class BlockAttention(Attention):
    """The same matrices make keys and values from the context and from the block."""

    def keys_and_values(self, x: Float[Array, "tokens width"], batch: ForwardBatch) -> tuple[Heads, Heads]:
        """Returns the keys, before RoPE, and the values."""
        projections = Projection(self.key, bias=self.key_bias), Projection(self.value, bias=self.value_bias)
        k, v = map(self._by_head, batch.linears(x, *projections))
        return batch.rms_norm(k, self.key_gain, self.eps), v

    def __call__(
        self, x: Float[Array, "tokens width"], cache: Cache, batch: ForwardBatch, hooks: Hooks = no_hooks
    ) -> tuple[Float[Array, "tokens width"], Cache]:
        q = self._by_head(batch.linear(x, self.query, bias=self.query_bias))
        q = batch.rms_norm(q, self.query_gain, self.eps)
        out, cache = cache.attend(q, *self.keys_and_values(x, batch), self.config, batch)
        return batch.linear(out.reshape(len(x), -1), self.output, jnp.float32, self.output_bias), cache

    def _by_head(self, x: Array) -> Heads:
        return x.reshape(len(x), -1, self.config.head_width)


class BlockLayer(Layer):
    """An ordinary pre-norm layer. Its mixer is not registered, since no target model can have one."""

    def __init__(self, config: Any, decoder: ModelConfig) -> None:
        width, eps = decoder.width, decoder.eps
        self.mixer_port, self.feed_forward_port = PlainPort(width, eps), PlainPort(width, eps)
        self.mixer: BlockAttention = BlockAttention(config.mixer, width, eps)
        self.feed_forward = Mlp(config.feed_forward, width, eps)


class BlockDraft(DraftModel):
    def __init__(self, config: BlockDraftConfig) -> None:
        self.config, self.hook_points = config, config.hook_points
        self.default_tokens = self.max_tokens = config.block_size - config.unused_rows
        decoder, width = config.decoder, config.decoder.width
        self.context_projection = weight((width, "joined"), (len(config.hook_points) * width, "embed"))
        self.context_gain = weight((width, "embed"))
        self.layers = nnx.List(BlockLayer(layer, decoder) for layer in decoder.layers)
        self.output_port = PlainPort(width, decoder.eps)
        if config.markov_rank:
            table = (decoder.vocab_size, "vocab"), (config.markov_rank, "rank")
            self.markov_embedding, self.markov_head = weight(*table), weight(*table)
        if config.confidence_inputs:  # held but not used: the engine goes by the acceptance that it measures
            self.confidence = weight((1, None), (config.confidence_inputs, None))
            self.confidence_bias = weight((1, None))

    def context(
        self, taps: Sequence[Float[Array, "tokens ..."]], batch: ForwardBatch
    ) -> Float[Array, "tokens width"]:
        """Returns the input of every layer's `keys_and_values`, for tokens that the target has read."""
        # c = RMSNorm(fc [a_1; ...; a_n]), where a tap of hyper-connections is the mean of their streams
        joined, *others = (a if a.ndim == 2 else ordered_sum(a, 1)[:, 0] / a.shape[1] for a in taps)
        for tap in others:
            joined = batch.join_channels(joined, tap)
        projected = batch.linear(_in_dtype(joined, batch), self.context_projection)
        return batch.rms_norm(projected, self.context_gain, self.config.decoder.eps)

    def block_ids(self, anchors: Int[Array, " blocks"], rows: int) -> Int[Array, " blocks*rows"]:
        return jnp.where(jnp.arange(rows) == 0, anchors[:, None], self.config.mask_token).ravel()

    def decode(
        self, ids: Int[Array, " tokens"], contexts: Sequence[Context], batch: ForwardBatch, target: Target
    ) -> tuple[Float[Array, "tokens width"], list[Cache]]:
        """Runs blocks through the layers, each with its own context. Returns the head's input."""
        stream = ResidualStream(target.embed(ids, batch)[None], 0)
        stream, caches = run_layers(self.layers, stream, contexts, batch, [no_hooks] * len(contexts))
        return self.output_port.read(stream, batch)[0], caches

    def with_markov_bias(
        self, logits: Float[Array, "tokens vocab"], previous: Int[Array, " tokens"], batch: ForwardBatch
    ) -> Float[Array, "tokens vocab"]:
        if not self.config.markov_rank:
            return logits
        # logits += markov_w2 markov_w1[previous token]
        embedded = _in_dtype(batch.embed(self.markov_embedding, previous), batch)
        return batch.gated_sum(batch.linear(embedded, self.markov_head, jnp.float32), None, base=logits)

    def block_rows(self, count: int) -> int:
        """Counts the rows that draft `count` tokens. If rows see later ones, the block must be whole."""
        is_causal = all(layer.mixer.config.causal for layer in self.layers)
        return count + self.config.unused_rows if is_causal else self.config.block_size

    def lookahead(self, count: int) -> int:
        has_pages = any(layer.mixer.config.window is None for layer in self.layers)
        return self.block_rows(count) if has_pages else 0

    def describe_cache(self, spec: CacheSpec) -> list[Cache]:
        def of_layer(attention: BlockAttentionConfig) -> PagedContext:
            row, block = ((attention.key_heads, "heads"), 2 * attention.head_width), self.config.block_size
            if attention.window is None:
                return PagedContext(spec.unsplit_pool(*row))
            ring = spec.ring(RingContext.rows_for(attention.window, block), *row)
            return RingContext(ring, block, self.config.decoder.max_positions)

        return [of_layer(layer.mixer.config) for layer in self.layers]

    def observe(
        self,
        values: Sequence[Float[Array, "tokens ..."]],
        following: Int[Array, " tokens"],
        caches: list[Cache],
        batch: ForwardBatch,
        target: Target,
    ) -> tuple[list[Cache], Any]:
        context, extended = self.context(values, batch), []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, kept = cache.rows_to_keep(context, batch)
            extended.append(cache.extended(*layer.mixer.keys_and_values(x, kept), layer.mixer.config, kept))
        return extended, None

    def propose(
        self,
        last: Any,
        anchors: Int[Array, " sequences"],
        caches: list[Cache],
        batch: ForwardBatch,
        target: Target,
        choose: Choose,
        count: int,
    ) -> tuple[list[Cache], Int[Array, "sequences count"]]:
        rows, sequences = self.block_rows(count), batch.sequences
        blocks = sequences._replace(boundaries=sequences.boundaries * rows)
        block_batch = batch.with_sequences(blocks, len(anchors) * rows)
        hidden, caches = self.decode(self.block_ids(anchors, rows), caches, block_batch, target)
        logits = target.logits(hidden, block_batch)

        tokens, first_rows = [anchors], jnp.arange(len(anchors)) * rows + self.config.unused_rows
        for nth in range(count):
            own = look_up(logits, first_rows + nth, backend=batch.backend)
            tokens.append(choose(self.with_markov_bias(own, tokens[-1], batch), nth))
        return caches, jnp.stack(tokens[1:], axis=1)


def _in_dtype(x: Float[Array, "tokens width"], batch: ForwardBatch) -> Float[Array, "tokens width"]:
    """Rounds to the dtype of activations. An operator does it, since on Ascend a cast goes to the host."""
    return x if x.dtype == batch.dtype else gated_sum(x, None, dtype=batch.dtype, backend=batch.backend)
