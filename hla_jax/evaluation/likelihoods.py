"""The log-likelihoods of many continuations, and whether each is what greedy decoding gives."""

from collections.abc import Hashable, Sequence

import numpy as np

from hla_jax.engine.requests import Request
from hla_jax.engine.sampling import SamplerOutput
from hla_jax.llm import LLM
from hla_jax.prompts.inputs import Tokens


class _Continuations(Request):
    """Scores in one pass the continuations that share an input, as the letters of a multiple choice do."""

    needs_logits = True

    def __init__(self, prompt: Tokens, continuations: list[list[int]]) -> None:
        super().__init__(prompt)
        self._continuations = continuations
        self.logprobs = [np.zeros(len(each)) for each in continuations]
        self.greedy: dict[int, int] = {}

    def first_wanted(self) -> int:
        return len(self.tokens) - max(map(len, self._continuations))

    def receive(self, position: int, sampled: SamplerOutput, logits: np.ndarray | None) -> None:
        assert logits is not None
        self.greedy[back := position - len(self.tokens)] = int(sampled.token)
        for tokens, logprobs in zip(self._continuations, self.logprobs, strict=True):
            if -back <= len(tokens):
                logprobs[back] = float(sampled.logprob) + float(logits[tokens[back]] - logits[sampled.token])
        super().receive(position, sampled, logits)


def likelihoods(llm: LLM, pairs: Sequence[tuple[list[int] | Tokens, list[int]]]) -> list[tuple[float, bool]]:
    """Scores (context, continuation) pairs. A context of ids that is too long is truncated on the left."""
    reader = llm.engine.prompts
    groups: dict[Hashable, list[int]] = {}
    inputs: dict[Hashable, Tokens] = {}
    for nth, (context, continuation) in enumerate(pairs):
        reader.require_length(len(continuation))
        if not continuation:
            continue
        if isinstance(context, Tokens):
            prompt = context._replace(ids=context.ids + continuation[:-1])
        else:
            prompt = Tokens((context + continuation)[-llm.context_limit - 1 : -1])
        inputs[key := (tuple(prompt.ids), *(span.picture.digest for span in prompt.images))] = prompt
        groups.setdefault(key, []).append(nth)
    requests = [
        _Continuations(
            prompt._replace(ids=reader.ids(prompt.ids)), [reader.ids(pairs[nth][1]) for nth in groups[key]]
        )
        for key, prompt in inputs.items()
    ]
    results = [(0.0, True)] * len(pairs)
    for request, members in zip(llm.engine.run(requests), groups.values(), strict=True):
        for nth, logprobs in zip(members, request.logprobs, strict=True):
            greedy = [request.greedy[back] for back in range(-len(logprobs), 0)]
            results[nth] = float(logprobs.sum()), greedy == pairs[nth][1]
    return results
