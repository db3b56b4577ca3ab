"""The kinds of request: prefill, logits, scoring and generation."""

import secrets
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from hla_jax.cache.session_cache import SessionCache
from hla_jax.engine.completion import Completion
from hla_jax.engine.logits_processor import LogitsProcessor
from hla_jax.engine.options import SchedulingParams
from hla_jax.engine.sampling import SamplerOutput, SamplingMetadata
from hla_jax.engine.sampling_params import SamplingParams
from hla_jax.errors import ConfigError
from hla_jax.layers.user_hooks import NO_HOOKS, HookSet
from hla_jax.prompts.constraints import Constraint
from hla_jax.prompts.inputs import PreparedPrompt, Tokens
from hla_jax.prompts.replies import CallDelta, Delta


class RequestHooks(NamedTuple):
    hook_set: HookSet
    place: int
    """The request's place among those of its call."""
    earlier_keys: dict[str, list[Any]]


class Request:
    """Runs tokens through the model. Subclasses say which positions' logits they want, and why."""

    needs_logits = False
    changes_logits = False
    """Whether it has penalties, biases or a constraint."""

    def __init__(self, prompt: Tokens) -> None:
        self.tokens, self.images = list(prompt.ids), prompt.images
        self.scheduling = SchedulingParams()
        self.start_cache: SessionCache | None = None  # a session's cache of the first tokens
        self.end_cache: SessionCache | None = None
        self.hooks: RequestHooks | None = None  # None until the engine gives it those of its caller
        self.left_out: list[int] = []  # the token after `tokens`, if a later request will compute it
        self.cached_tokens: int | None = None
        self.done = False
        self.error: Exception | None = None

    @property
    def deltas(self) -> list[Delta | CallDelta]:
        return []

    @property
    def hook_set(self) -> HookSet:
        return self.hooks.hook_set if self.hooks else NO_HOOKS

    def completion(self) -> Completion | None:
        return None

    def abort(self) -> None:
        """Only sets a flag, since the garbage collector may close a stream in the middle of a step."""
        self.done = True

    def fail(self, error: Exception) -> None:
        if not self.done:
            self.error, self.done = error, True

    def first_wanted(self) -> int:
        """Returns the first position whose logits it needs. Earlier ones may come from the prefix cache."""
        return 0

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        return SamplingMetadata()

    def most_drafts(self) -> int:
        """Counts the drafted tokens that could be of use after its newest token."""
        return 0

    def draft_choice(self, position: int) -> SamplingMetadata:
        """Says how a draft model should pick the token after `position`, to agree with the target."""
        return SamplingMetadata()

    def tokens_after(self, positions: range) -> list[int]:
        """Returns the token that follows each position. The last token stands in for an unknown one."""
        known = self.tokens[positions.start + 1 : positions.stop + 1]
        return [*known, *self.left_out, *self.tokens[-1:]][: len(positions)]

    def may_run_ahead(self) -> bool:
        """Whether the token that is being sampled will most likely be the input of another step."""
        return False

    def receive(self, position: int, sampled: SamplerOutput, logits: np.ndarray | None) -> None:
        """Takes a position's result. After a preemption, earlier positions may come again."""
        self.done |= position == len(self.tokens) - 1

    def recover(self) -> None:
        """Restores a consistent state after an interrupt, which may have come in the middle of `receive`."""


class Prefill(Request):
    """Fills the cache, and generates nothing."""

    def first_wanted(self) -> int:
        return len(self.tokens) - 1


class Logits(Request):
    needs_logits = True

    def __init__(self, prompt: Tokens, vocab_size: int) -> None:
        super().__init__(prompt)
        self.logits = np.empty((len(self.tokens), vocab_size), np.float32)

    def receive(self, position: int, sampled: SamplerOutput, logits: np.ndarray | None) -> None:
        self.logits[position] = logits
        super().receive(position, sampled, logits)


class Scoring(Request):
    def __init__(self, context: Tokens, continuation: list[int]) -> None:
        super().__init__(Tokens(context.ids + continuation[:-1], context.images))
        self.logprobs = np.empty(len(continuation), np.float32)
        self.done = not continuation
        self._first, self._targets = len(context.ids) - 1, continuation

    def first_wanted(self) -> int:
        return self._first

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        return SamplingMetadata(forced=self._targets[position - self._first])

    def receive(self, position: int, sampled: SamplerOutput, logits: np.ndarray | None) -> None:
        self.logprobs[position - self._first] = sampled.logprob
        super().receive(position, sampled, logits)


def _likeliest(sampled: SamplerOutput, count: int) -> dict[int, float]:
    return dict(zip(sampled.top_tokens[:count].tolist(), sampled.top_logprobs[:count].tolist(), strict=True))


class Generation(Request):
    def __init__(
        self, prompt: PreparedPrompt, options: SamplingParams, stop_ids: Collection[int], limit: int
    ) -> None:
        """`limit` is the most tokens that the model can be given."""
        super().__init__(prompt.tokens)
        self.options, self.prompt_tokens, self._new_reply = options, len(self.tokens), prompt.new_reply
        self.scheduling = SchedulingParams(int(options.priority), options.timeout)
        self.reply = self._new_reply(options.stop_strings)
        self.finish_reason = "length"
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.done = options.max_new_tokens == 0
        self._grammar, self.changes_logits = prompt.grammar, bool(prompt.grammar or options.changes_logits)
        self._stop_ids = () if options.ignore_eos and not self._grammar else stop_ids
        # Both are made for the first token and dropped after the last, since they are large.
        self._constraint: Constraint | None = None
        self._processor: LogitsProcessor | None = None
        self._max_length = min(self.prompt_tokens + int(options.max_new_tokens), limit + 1)
        seed = secrets.randbits(64) if options.seed is None else int(options.seed) % 2**64
        self._key = divmod(seed, 2**32)

    @property
    def deltas(self) -> list[Delta | CallDelta]:
        return self.reply.deltas

    def completion(self) -> Completion:
        return Completion(
            text=self.reply.joined("text"),
            tokens=self.tokens[self.prompt_tokens :],
            finish_reason=self.finish_reason,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens or 0,
            logprobs=self.logprobs if self.options.wants_logprobs else None,
            top_logprobs=self.top_logprobs if self.options.alternatives else None,
            reasoning=self.reply.joined("reasoning"),
            tool_calls=self.reply.tool_calls,
        )

    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        options = self.options
        if not self._processor and self.changes_logits:
            self._processor = LogitsProcessor(options, self.tokens, self.prompt_tokens)
        if self._processor and (constraint := self._current_constraint()):
            try:
                self._processor.allowed = constraint.allowed()
            except ConfigError as error:
                self.fail(error)
        return self.draft_choice(position)._replace(
            alternatives=options.alternatives, processor=self._processor
        )

    def draft_choice(self, position: int) -> SamplingMetadata:
        options = self.options
        return SamplingMetadata(
            temperature=options.temperature,
            top_k=options.top_k or 0,
            top_p=options.top_p or 1.0,
            min_p=options.min_p or 0.0,
            key=self._key,
            draw=position + 1 - self.prompt_tokens,
        )

    def most_drafts(self) -> int:
        is_generating = not (self.done or self.hook_set) and len(self.tokens) > self.prompt_tokens
        return self._max_length - len(self.tokens) - 1 if is_generating else 0

    def may_run_ahead(self) -> bool:
        return not self.done and len(self.tokens) + 1 < self._max_length

    def _current_constraint(self) -> Constraint | None:
        if self._grammar and not self._constraint:
            self._constraint = Constraint(self._grammar, self._stop_ids)
        return self._constraint

    def receive(self, position: int, sampled: SamplerOutput, logits: np.ndarray | None) -> None:
        token, count = int(sampled.token), self.options.alternatives
        self.logprobs.append(float(sampled.logprob))
        if count:
            self.top_logprobs.append(_likeliest(sampled, count))
        self.tokens.append(token)  # the commit point: `recover` can rebuild the rest from the tokens
        self._add_to_reply(token, len(self.tokens))

    def recover(self) -> None:
        made = self.tokens[self.prompt_tokens :]
        del self.logprobs[len(made) :], self.top_logprobs[len(made) :]
        reply = self._new_reply(self.options.stop_strings)
        reply.call_ids = self.reply.call_ids  # which a stream may have sent already
        self.reply, self._constraint = reply, None
        for length, token in enumerate(made, self.prompt_tokens + 1):
            self._add_to_reply(token, length)

    def _add_to_reply(self, token: int, length: int) -> None:
        ended = token in self._stop_ids
        if not ended:
            self.reply.add(token)
            if constraint := self._current_constraint():
                constraint.add(token)
                ended = constraint.is_complete and not self._stop_ids
        if ended or self.reply.stopped or length >= self._max_length:
            self.reply.finish(cut=not ended)
            if ended or self.reply.stopped:
                self.finish_reason = "tool_calls" if self.reply.tool_calls else "stop"
            self.done, self._constraint, self._processor = True, None, None


class Score(NamedTuple):
    logprob: float
    likeliest: dict[int, float]


class ScoredGeneration(Generation):
    """A generation that also scores each token of the prompt but the first."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.prompt_scores: list[Score] = []
        self.done &= self._has_scored

    @property
    def _has_scored(self) -> bool:
        return len(self.prompt_scores) == self.prompt_tokens - 1

    def first_wanted(self) -> int:
        return super().first_wanted() if self._has_scored else len(self.prompt_scores)

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        if position + 1 >= self.prompt_tokens:
            return super().sampling_metadata(position)
        return SamplingMetadata(forced=self.tokens[position + 1], alternatives=self.options.alternatives)

    def receive(self, position: int, sampled: SamplerOutput, logits: np.ndarray | None) -> None:
        if position + 1 >= self.prompt_tokens:
            return super().receive(position, sampled, logits)
        likeliest = _likeliest(sampled, self.options.alternatives)
        self.prompt_scores.append(Score(float(sampled.logprob), likeliest))
        self.done |= self._has_scored and self.options.max_new_tokens == 0

    def recover(self) -> None:
        super().recover()
        self.done |= self._has_scored and self.options.max_new_tokens == 0
