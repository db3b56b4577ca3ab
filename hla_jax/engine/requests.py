"""What the engine can be asked to do with a sequence of tokens."""

import secrets
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from hla_jax.cache.block_manager import Allocation
from hla_jax.cache.session_cache import SessionCache
from hla_jax.engine.options import SamplingParams
from hla_jax.engine.sampling import SamplerOutput, SamplingMetadata
from hla_jax.engine.sharing import Prefix
from hla_jax.prompts.inputs import Tokens
from hla_jax.prompts.replies import NewReply


class Request:
    """Runs tokens through the model. Subclasses say which positions' logits they want, and why."""

    needs_logits = False

    def __init__(self, prompt: Tokens) -> None:
        self.tokens, self.images = list(prompt.ids), prompt.images
        self.computed = 0
        self.allocation: Allocation | None = None
        self.done = False
        self.error: Exception | None = None
        self.prefix = Prefix()
        self.cached_tokens: int | None = None
        self.has_lost_pages = False
        # For a session: the state that it starts from, whether it leaves one, and that one.
        self.origin: SessionCache | None = None
        self.keeps = False
        self.kept: SessionCache | None = None
        self.scope = b""
        """It shares prefixes and images' features only with requests of the same."""
        self.priority = 0
        self.timeout: float | None = None
        self.waited = 0.0
        """Seconds of its timeout that passed before it reached the engine."""
        # The scheduler's notes.
        self.rank, self.call, self.last_step, self.shared_pages = (0, 0), 0, 0, 0
        self.slice: float | None = None
        self.suspect_until = 0
        """Where its part ended in a step that failed."""

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    def fail(self, error: Exception) -> None:
        if not self.done:
            self.error, self.done = error, True

    def first_wanted(self) -> int:
        """Positions before it may come from the cache."""
        return 0

    def choice(self, position: int) -> SamplingMetadata:
        return SamplingMetadata()

    def receive(self, position: int, chosen: SamplerOutput, logits: np.ndarray | None) -> None:
        """Takes a position's result. After a preemption, earlier positions may come again."""
        self.done |= position == len(self.tokens) - 1

    def recover(self) -> None:
        """After an interrupt, which may have come in the middle of `receive`."""


class Reading(Request):
    """Only fills the cache."""

    def first_wanted(self) -> int:
        return len(self.tokens) - 1


class Logits(Request):
    needs_logits = True

    def __init__(self, prompt: Tokens, vocab_size: int) -> None:
        super().__init__(prompt)
        self.logits = np.empty((len(self.tokens), vocab_size), np.float32)

    def receive(self, position: int, chosen: SamplerOutput, logits: np.ndarray | None) -> None:
        self.logits[position] = logits
        super().receive(position, chosen, logits)


class Scoring(Request):
    def __init__(self, context: Tokens, continuation: list[int]) -> None:
        super().__init__(Tokens(context.ids + continuation[:-1], context.images))
        self.logprobs = np.empty(len(continuation), np.float32)
        self.done = not continuation
        self._first, self._targets = len(context.ids) - 1, continuation

    def first_wanted(self) -> int:
        return self._first

    def choice(self, position: int) -> SamplingMetadata:
        return SamplingMetadata(forced=self._targets[position - self._first])

    def receive(self, position: int, chosen: SamplerOutput, logits: np.ndarray | None) -> None:
        self.logprobs[position - self._first] = chosen.logprob
        super().receive(position, chosen, logits)


def _likeliest(chosen: SamplerOutput, count: int) -> dict[int, float]:
    return dict(zip(chosen.top_tokens[:count].tolist(), chosen.top_logprobs[:count].tolist(), strict=True))


class Generation(Request):
    def __init__(
        self,
        prompt: Tokens,
        options: SamplingParams,
        new_reply: NewReply,
        stop_ids: Collection[int],
        limit: int,
    ) -> None:
        """`limit` is the most tokens that the model can be given."""
        super().__init__(prompt)
        self.options, self.prompt_tokens, self._new_reply = options, len(prompt.ids), new_reply
        self.priority, self.timeout = int(options.priority), options.timeout
        self.reply = new_reply(options.stop_strings)
        self.finish_reason = "length"
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.done = options.max_new_tokens == 0
        self._stop_ids = () if options.ignore_eos else stop_ids
        self._most = min(self.prompt_tokens + int(options.max_new_tokens), limit + 1)
        seed = secrets.randbits(64) if options.seed is None else int(options.seed) % 2**64
        self._key = divmod(seed, 2**32)

    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    def choice(self, position: int) -> SamplingMetadata:
        options = self.options
        return SamplingMetadata(
            temperature=options.temperature,
            top_k=options.top_k or 0,
            top_p=options.top_p or 1.0,
            key=self._key,
            draw=position + 1 - self.prompt_tokens,
            alternatives=options.alternatives,
        )

    def receive(self, position: int, chosen: SamplerOutput, logits: np.ndarray | None) -> None:
        token, count = int(chosen.token), self.options.alternatives
        self.logprobs.append(float(chosen.logprob))
        if count:
            self.top_logprobs.append(_likeliest(chosen, count))
        self.tokens.append(token)  # from here on it counts, and `recover` can make up the rest
        self._read(token, len(self.tokens))

    def recover(self) -> None:
        made = self.tokens[self.prompt_tokens :]
        del self.logprobs[len(made) :], self.top_logprobs[len(made) :]
        self.reply = self._new_reply(self.options.stop_strings)
        for length, token in enumerate(made, self.prompt_tokens + 1):
            self._read(token, length)

    def _read(self, token: int, length: int) -> None:
        ended = token in self._stop_ids
        if not ended:
            self.reply.add(token)
        if ended or self.reply.stopped or length >= self._most:
            self.reply.finish(cut=not ended)
            if ended or self.reply.stopped:
                self.finish_reason = "tool_calls" if self.reply.tool_calls else "stop"
            self.done = True


class Score(NamedTuple):
    logprob: float
    likeliest: dict[int, float]


class ScoredGeneration(Generation):
    """Also scores each token of the prompt but the first."""

    def __init__(
        self,
        prompt: Tokens,
        options: SamplingParams,
        new_reply: NewReply,
        stop_ids: Collection[int],
        limit: int,
    ) -> None:
        super().__init__(prompt, options, new_reply, stop_ids, limit)
        self.prompt_scores: list[Score] = []
        self.done &= self._has_scored

    @property
    def _has_scored(self) -> bool:
        return len(self.prompt_scores) == self.prompt_tokens - 1

    def first_wanted(self) -> int:
        return super().first_wanted() if self._has_scored else len(self.prompt_scores)

    def choice(self, position: int) -> SamplingMetadata:
        if position + 1 >= self.prompt_tokens:
            return super().choice(position)
        return SamplingMetadata(forced=self.tokens[position + 1], alternatives=self.options.alternatives)

    def receive(self, position: int, chosen: SamplerOutput, logits: np.ndarray | None) -> None:
        if position + 1 >= self.prompt_tokens:
            return super().receive(position, chosen, logits)
        self.prompt_scores.append(Score(float(chosen.logprob), _likeliest(chosen, self.options.alternatives)))
        self.done |= self._has_scored and self.options.max_new_tokens == 0

    def recover(self) -> None:
        super().recover()
        self.done |= self._has_scored and self.options.max_new_tokens == 0
