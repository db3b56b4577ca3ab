"""The log-likelihoods of many continuations, and whether each is what greedy decoding gives."""

from collections.abc import Sequence

import numpy as np

from hla_jax.engine.requests import Request
from hla_jax.engine.sampling import SamplerOutput
from hla_jax.llm import LLM
from hla_jax.prompts.inputs import Tokens


class _Continuations(Request):
    """Those that need the same input, such as the letters of a multiple choice, share one pass."""

    needs_logits = True

    def __init__(self, ids: list[int], continuations: list[list[int]]) -> None:
        super().__init__(Tokens(ids))
        self._continuations = continuations
        self.logprobs = [np.zeros(len(each)) for each in continuations]
        self.likeliest: dict[int, int] = {}

    def first_wanted(self) -> int:
        return len(self.tokens) - max(map(len, self._continuations))

    def receive(self, position: int, sampled: SamplerOutput, logits: np.ndarray | None) -> None:
        assert logits is not None
        self.likeliest[back := position - len(self.tokens)] = int(sampled.token)
        for tokens, logprobs in zip(self._continuations, self.logprobs, strict=True):
            if -back <= len(tokens):
                logprobs[back] = float(sampled.logprob) + float(logits[tokens[back]] - logits[sampled.token])
        super().receive(position, sampled, logits)


def likelihoods(llm: LLM, pairs: Sequence[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
    """For pairs of a context and a continuation. A context that is too long loses its start."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for nth, (context, continuation) in enumerate(pairs):
        llm.engine.prompts.require_length(len(continuation))
        if continuation:
            groups.setdefault(tuple((context + continuation)[-llm.context_limit - 1 : -1]), []).append(nth)
    requests = [
        _Continuations(
            llm.engine.prompts.ids(ids), [llm.engine.prompts.ids(pairs[nth][1]) for nth in members]
        )
        for ids, members in groups.items()
    ]
    results = [(0.0, True)] * len(pairs)
    for request, members in zip(llm.engine.run(requests), groups.values(), strict=True):
        for nth, logprobs in zip(members, request.logprobs, strict=True):
            greedy = [request.likeliest[back] for back in range(-len(logprobs), 0)]
            results[nth] = float(logprobs.sum()), greedy == pairs[nth][1]
    return results
