"""The interface of a draft model: a small network that predicts its target's next tokens, for speculation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.mixer import Cache
from hla_jax.layers.weights import Weight

Choose = Callable[[Float[Array, "sequences vocab"], int], Int[Array, " sequences"]]
"""Picks each sequence's nth drafted token from its logits."""


class Target(NamedTuple):
    """The weights of the target model that a draft shares."""

    embedding: Weight
    head: Weight

    def embed(self, ids: Int[Array, " tokens"], batch: ForwardBatch) -> Float[Array, "tokens width"]:
        return batch.embed(self.embedding, ids)

    def logits(
        self, hidden: Float[Array, "tokens width"], batch: ForwardBatch
    ) -> Float[Array, "tokens vocab"]:
        return batch.linear(hidden, self.head, jnp.float32)


class DraftModel(nnx.Module):
    """It runs on the target's last pipeline stage, in a batch that does not split tokens over devices.

    The anchor is a sequence's newest token, which the target has not read yet.
    """

    hook_points: tuple[str, ...]
    """The target's hook points that it reads, such as "final_hidden" or "layers.3.hidden"."""
    default_tokens: int = 3
    max_tokens: int | None = None
    """The most tokens that it can draft at once, if there is a limit."""

    def lookahead(self, count: int) -> int:
        """Counts the positions, from the anchor's on, that `propose` writes to pages of its cache."""
        return count

    def describe_cache(self, spec: CacheSpec) -> list[Cache]:
        """Declares each layer's cache, as a mixer does. Its pages and slots are the target's.

        A snapshot of its state may be taken up to one round after the position that it is for.
        """
        raise NotImplementedError

    def observe(
        self,
        values: Sequence[Float[Array, "tokens ..."]],
        following: Int[Array, " tokens"],
        caches: list[Cache],
        batch: ForwardBatch,
        target: Target,
    ) -> tuple[list[Cache], Any]:
        """Adds to the cache the tokens that the target has read and kept, in the prompt or after it.

        It gets their `values` at `hook_points`, and the token `following` each. It also returns any tree of
        arrays `[tokens, width]` that `propose` needs.
        """
        raise NotImplementedError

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
        """Drafts the `count` tokens after each anchor. `last` has each sequence's last row from `observe`.

        The batch has one row for each sequence, at its anchor's position, and empty sequences after them.
        What this writes to the cache must not matter once `observe` has passed over those positions.
        """
        raise NotImplementedError
