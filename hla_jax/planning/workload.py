"""A plan's workload, and the shapes of its steps on a mesh."""

from dataclasses import dataclass

from hla_jax.engine.buckets import fitting, max_unsplit, token_buckets
from hla_jax.layers.cost import StepShape
from sharding.degrees import Degrees

DEFAULT_CONTEXT = 32768


@dataclass(frozen=True)
class Workload:
    context: int  # tokens per sequence
    batch: int
    step_tokens: int
    cache_tokens: int | None = None  # the whole KV cache; by default, room for every sequence's context

    @property
    def prompts(self) -> int:
        """The number of whole contexts that the cache holds at once."""
        return min(self.batch, max(1, self.cache_tokens // self.context)) if self.cache_tokens else self.batch

    def slots(self, degrees: Degrees) -> int:
        """Counts the sequences of one data-parallel rank."""
        return -(-self.batch // degrees.dp)

    def pages(self, degrees: Degrees, page_tokens: int) -> int:
        """Counts the pages of one data-parallel rank, which holds each of its sequences whole."""
        if self.cache_tokens:
            return -(-self.cache_tokens // (degrees.dp * page_tokens))
        return self.slots(degrees) * -(-self.context // page_tokens)

    def prefill(self, degrees: Degrees, page_axis: str, prompts: int | None = None) -> StepShape:
        """The prefill step of a rank that has this many prompts, or all that it can hold."""
        prompts = prompts or self.slots(degrees)
        return self._padded(degrees, page_axis, self.context * prompts, prompts)

    def decode(self, degrees: Degrees, page_axis: str) -> StepShape:
        """A rank's decode step. Pipeline stages divide its sequences among them."""
        slots = self.slots(degrees)
        return self._padded(degrees, page_axis, -(-slots // degrees.pp), slots)

    def _padded(self, degrees: Degrees, page_axis: str, tokens: int, sequences: int) -> StepShape:
        """Pads a step as the engine does."""
        tokens = fitting(token_buckets(self.step_tokens), min(tokens, self.step_tokens))
        split = degrees.devices > 1 and tokens > max_unsplit(self.step_tokens, self.slots(degrees))
        tokens += -tokens % degrees.rank_devices * split
        return StepShape(degrees, tokens, min(tokens, sequences), split, self.pages(degrees, 1), page_axis)
