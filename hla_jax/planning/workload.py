"""A plan's workload, and the shapes of its steps on a mesh."""

from dataclasses import dataclass

from hla_jax.engine.buckets import fitting, max_unsplit, token_buckets
from hla_jax.layers.cost import StepShape
from sharding.degrees import Degrees


@dataclass(frozen=True)
class Workload:
    context: int  # tokens per sequence
    batch: int
    step_tokens: int
    cache_tokens: int | None = None  # the whole KV cache; by default, room for every sequence's context

    def pages(self, page_tokens: int) -> int:
        if self.cache_tokens:
            return -(-self.cache_tokens // page_tokens)
        return self.batch * -(-self.context // page_tokens)

    def prefill(self, degrees: Degrees) -> StepShape:
        """The largest prefill step, padded as the engine pads it."""
        return self._padded(self.context * self.batch, degrees)

    def prompt(self, degrees: Degrees) -> StepShape:
        """A prefill step of a single prompt."""
        return self._padded(self.context, degrees)

    def decode(self, degrees: Degrees) -> StepShape:
        """A decode step. Pipeline stages divide the batch among them."""
        return self._padded(-(-self.batch // degrees.pp), degrees)

    def _padded(self, tokens: int, degrees: Degrees) -> StepShape:
        tokens = fitting(token_buckets(self.step_tokens), min(tokens, self.step_tokens))
        split = degrees.devices > 1 and tokens > max_unsplit(self.step_tokens, self.batch)
        tokens += -tokens % degrees.parts("experts") * split
        return StepShape(degrees, tokens, min(tokens, self.batch), split, self.pages(1))
