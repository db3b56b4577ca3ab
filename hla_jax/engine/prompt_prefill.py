"""The request that computes a generation's prompt on the prefill mesh."""

import dataclasses
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from hla_jax.cache.session_cache import SessionCache
from hla_jax.engine.requests import Prefill, Request
from hla_jax.engine.sampling import SamplerOutput, SamplingMetadata
from hla_jax.prompts.inputs import Tokens


class PromptPrefill(Prefill):
    """Computes all but the last token of `requests`, which have the same tokens, and keeps the cache.

    It ends when they all have, and its errors are theirs. The first may score its prompt through it.
    """

    def __init__(self, requests: Sequence[Request], on_end: Callable[["PromptPrefill"], None]) -> None:
        self.requests, self._on_end, first = requests, on_end, requests[0]
        super().__init__(Tokens(first.tokens[:-1], first.images))
        self.scheduling = dataclasses.replace(first.scheduling, keeps_cache=True)
        self.start_cache, self.hooks, self.left_out = first.start_cache, first.hooks, first.tokens[-1:]

    @property
    def done(self) -> bool:
        return self._has_ended or all(request.done for request in self.requests)

    @done.setter
    def done(self, value: bool) -> None:
        self._has_ended = value

    @property
    def start_cache(self) -> SessionCache | None:
        """Held weakly, since a session that has cancelled its call cannot take it back from here."""
        return self._start_cache() if self._start_cache else None

    @start_cache.setter
    def start_cache(self, cache: SessionCache | None) -> None:
        self._start_cache = weakref.ref(cache) if cache else None

    def fail(self, error: Exception) -> None:
        if not self.done:
            self._on_end(self)
            for request in self.requests:
                request.fail(error)

    def first_wanted(self) -> int:
        return min(self.requests[0].first_wanted(), super().first_wanted())

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        first = self.requests[0]
        return first.sampling_metadata(position) if position >= first.first_wanted() else SamplingMetadata()

    def receive(self, position: int, sampled: SamplerOutput, logits: np.ndarray | None) -> None:
        if position >= (first := self.requests[0]).first_wanted():
            first.receive(position, sampled, logits)
        if position == len(self.tokens) - 1:
            self._on_end(self)
            self.done = True

    def recover(self) -> None:
        self.requests[0].recover()
