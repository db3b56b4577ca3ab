"""Multi-token prediction (MTP): one more decoder layer, which drafts by reading its own output again."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from hla_jax.config import ModelConfig
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.draft_model import Choose, DraftModel, Target
from hla_jax.layers.layer import Layer
from hla_jax.layers.mixer import Cache
from hla_jax.layers.residuals import port
from hla_jax.layers.stream import ResidualStream
from hla_jax.layers.weights import weight


class Prediction(NamedTuple):
    hidden: Float[Array, "tokens width"]
    """The input of the head, and of the next drafted step."""
    selection: Int[Array, "tokens top_k"] | None
    """The positions that a `shared` indexer selected, to which the later steps attend as well."""


class Mtp(DraftModel):
    """The row at position t joins the target's state there with token t + 1, and predicts token t + 2."""

    hook_points = ("final_hidden",)

    def __init__(self, config: ModelConfig) -> None:
        """Takes a config with plain residuals and one layer, whose mixer is attention."""
        self.config = config
        self.embedding_port, self.hidden_port, self.output_port = (port(config) for _ in range(3))
        self.projection = weight((config.width, "joined"), (2 * config.width, "embed"))
        self.layers = nnx.List(Layer(layer, config) for layer in config.layers)

    def lookahead(self, count: int) -> int:
        return count - 1  # `observe` has already computed the row that predicts the first token

    def describe_cache(self, spec: CacheSpec) -> list[Cache]:
        return [self.layers[0].mixer.describe_cache(spec)]

    def observe(
        self,
        values: Sequence[Float[Array, "tokens ..."]],
        following: Int[Array, " tokens"],
        caches: list[Cache],
        batch: ForwardBatch,
        target: Target,
    ) -> tuple[list[Cache], Prediction]:
        hidden, cache = self._predict(values[0], target.embed(following, batch), caches[0], batch)
        return [cache], Prediction(hidden, batch.shared_selection if self._shares_selection else None)

    def propose(
        self,
        last: Prediction,
        anchors: Int[Array, " sequences"],
        caches: list[Cache],
        batch: ForwardBatch,
        target: Target,
        choose: Choose,
        count: int,
    ) -> tuple[list[Cache], Int[Array, "sequences count"]]:
        hidden, sequences = last.hidden, batch.all_sequences
        cache = caches[0]._replace(indexer=None) if self._shares_selection else caches[0]
        tokens = [choose(target.logits(hidden, batch), 0)]
        for nth in range(1, count):
            past = sequences.past + (nth - 1) * jnp.diff(sequences.boundaries)
            step = batch.with_sequences(sequences._replace(past=past))
            step.shared_selection = last.selection
            hidden, cache = self._predict(hidden, target.embed(tokens[-1], step), cache, step)
            tokens.append(choose(target.logits(hidden, step), nth))
        return [self._without_drafted_state(cache, caches[0])], jnp.stack(tokens, axis=1)

    def _predict(
        self,
        hidden: Float[Array, "tokens width"],
        embedded: Float[Array, "tokens width"],
        cache: Cache,
        batch: ForwardBatch,
    ) -> tuple[Float[Array, "tokens width"], Cache]:
        # z = projection [RMSNorm(embedded) ; RMSNorm(hidden)];  out = RMSNorm(Layer(z))
        embedded, _ = self.embedding_port.read(ResidualStream(embedded[None], 0), batch)
        hidden, _ = self.hidden_port.read(ResidualStream(hidden[None], 0), batch)
        z = batch.linear(batch.join_channels(embedded, hidden), self.projection, jnp.float32)
        stream, cache = self.layers[0](ResidualStream(z[None], 0), cache, batch)
        return self.output_port.read(stream, batch)[0], cache

    def _without_drafted_state(self, cache: Cache, before: Cache) -> Cache:
        """Puts back the indexer's unfinished group. `observe` overwrites the drafted rows of the pages."""
        if not self.config.indexers:
            return cache
        index = cache.indexer or before.indexer
        return cache._replace(indexer=index._replace(unfinished=before.indexer.unfinished))

    @property
    def _shares_selection(self) -> bool:
        return any(indexer.shared for indexer in self.config.indexers)
