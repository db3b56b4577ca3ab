"""The KV cache of one layer of a block draft: pages, or a ring buffer under a sliding window.

On a mesh, each device has every row of its own heads, so attention needs no collective.
"""

import dataclasses
from dataclasses import dataclass
from typing import Protocol, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.config import AttentionConfig
from hla_jax.layers.batch import ForwardBatch
from pallas_kernels.cache import rotate_and_cache
from pallas_kernels.lookup import look_up
from pallas_kernels.pages import Pool

Heads = Float[Array, "tokens heads width"]


@dataclass(frozen=True, kw_only=True)
class BlockAttentionConfig(AttentionConfig):
    """Grouped-query attention from a block to its context and to itself."""

    causal: bool = False
    """Whether a row sees only the rows of its block up to its own. Otherwise it sees later ones too."""
    window: int | None = None
    """A row sees only positions that are less than this far from its own."""


class Context(Protocol):
    """What a block attends to. A trainer may pass its own, with a mask for many blocks of one text."""

    def attend(
        self, q: Heads, k: Heads, v: Heads, config: BlockAttentionConfig, batch: ForwardBatch
    ) -> tuple[Heads, Self]:
        """Applies RoPE to the block's `q` and `k`, and attends to the context and the block."""
        ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedContext:
    """Each row of the pool is a key followed by its value. Its page table is the target's."""

    pool: Pool

    def rows_to_keep(
        self, x: Float[Array, "tokens width"], batch: ForwardBatch
    ) -> tuple[Float[Array, "kept width"], ForwardBatch]:
        """Returns the rows of a step that the cache has room for, and their batch."""
        return x, batch

    def extended(self, k: Heads, v: Heads, config: BlockAttentionConfig, batch: ForwardBatch) -> Self:
        """Applies RoPE to `k`, and caches it with `v`."""
        return self._rotate_and_cache(k, k, v, config, batch)[1]

    def attend(
        self, q: Heads, k: Heads, v: Heads, config: BlockAttentionConfig, batch: ForwardBatch
    ) -> tuple[Heads, Self]:
        # The block's rows lie after the context, where the tokens that the target keeps will replace them.
        q, cache = self._rotate_and_cache(q, k, v, config, batch)
        out = pk.attention(
            q,
            cache.pool,
            self._addresses(batch.sequences),
            scale=config.head_width**-0.5,
            values=(config.head_width, 2 * config.head_width),
            selected=self._window(batch.positions(len(q)), config),
            causal=config.causal,
            backend=batch.backend,
        )
        return out, cache

    def _rotate_and_cache(
        self, q: Heads, k: Heads, v: Heads, config: BlockAttentionConfig, batch: ForwardBatch
    ) -> tuple[Heads, Self]:
        frequencies = jnp.array(config.rotary.frequencies, jnp.float32)
        arrays = q, k, v, frequencies, self.pool, self._addresses(batch.sequences)
        q, pool = rotate_and_cache(*arrays, scale=config.rotary.scale, backend=batch.backend)
        return q, dataclasses.replace(self, pool=pool)

    def _addresses(self, sequences: pk.Sequences) -> pk.Sequences:
        return sequences

    def _window(self, positions: Int[Array, " tokens"], config: BlockAttentionConfig) -> Array | None:
        return None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RingContext(PagedContext):
    """The pool has one page for each slot, and position `p` is row `p` modulo the page's size."""

    block_size: int = dataclasses.field(metadata={"static": True})
    max_positions: int = dataclasses.field(metadata={"static": True})

    @staticmethod
    def rows_for(window: int, block_size: int) -> int:
        """Sizes a ring, so that a snapshot taken one round late still holds its position's window.

        That round has added at most `block_size + 1` tokens, and then a block after them.
        """
        return (window - 1) + (block_size + 1) + block_size

    def rows_to_keep(
        self, x: Float[Array, "tokens width"], batch: ForwardBatch
    ) -> tuple[Float[Array, "kept width"], ForwardBatch]:
        # A longer chunk would write some rows of the ring twice, in no fixed order.
        sequences, ring = batch.sequences, self.pool.shape[1]
        if len(x) <= ring:
            return x, batch
        skipped = jnp.maximum(jnp.diff(sequences.boundaries) - ring, 0)
        ends = sequences._replace(
            boundaries=sequences.boundaries - jnp.cumsum(jnp.pad(skipped, (1, 0))),
            past=sequences.past + skipped,
        )
        rows = min(len(x), ring * len(skipped))
        source = jnp.arange(rows) + jnp.cumsum(skipped)[ends.locate(rows)[0]]
        return look_up(x, source, zero_unknown=True, backend=batch.backend), batch.with_sequences(ends, rows)

    def _addresses(self, sequences: pk.Sequences) -> pk.Sequences:
        """Gives each sequence a page table in which every entry is its slot."""
        laps = -(-(self.max_positions + self.block_size) // self.pool.shape[1])
        table = jnp.broadcast_to(sequences.slots[:, None], (len(sequences.slots), laps))
        return sequences._replace(page_table=table)

    def _window(self, positions: Int[Array, " tokens"], config: BlockAttentionConfig) -> Array | None:
        """Lists the positions in each row's window. Attention skips those outside the sequence."""
        assert config.window is not None
        ahead = 0 if config.causal else min(config.window, self.block_size) - 1
        return positions[:, None] + jnp.arange(1 - config.window, ahead + 1)
