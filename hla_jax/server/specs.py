"""Turns a validated body into engine requests, identically in every process of a mesh."""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from hla_jax.engine.requests import Generation, ScoredGeneration
from hla_jax.engine.sampling import SamplerOutput
from hla_jax.engine.sampling_params import SamplingParams
from hla_jax.errors import ConfigError, PromptError
from hla_jax.llm import LLM
from hla_jax.prompts.inputs import PreparedPrompt, Span, Tokens
from hla_jax.prompts.output_format import OutputFormat
from hla_jax.server import settings
from hla_jax.server.bodies import AppendBody, AskBody, ChatBody, CompletionBody, Generating
from hla_jax.server.prompts import read_chat, read_images, refuse_long_text

_OPENAI_DEFAULTS, _DEFAULT_COMPLETION_TOKENS = {"temperature": 1.0}, 16


class RequestSpec(BaseModel):
    """A request as it is broadcast to all processes. Exactly one of the four bodies is set."""

    completion: CompletionBody | None = None
    chat: ChatBody | None = None
    append: AppendBody | None = None
    ask: AskBody | None = None
    scope: str
    max_new_tokens: int | None
    session: str | None = None
    session_tail: list[int] = Field(default_factory=list)
    """The session's last tokens, on which the tokens of the next text may depend."""
    changes_session: bool = False
    waited: float = 0
    chat_ids: tuple[list[int], list[int]] | None = None
    """Process 0's token ids and image offsets, because a chat template may insert the time."""
    random_seed: int = Field(default_factory=lambda: secrets.randbits(64))

    @property
    def generating(self) -> Generating | None:
        return self.completion or self.chat or self.ask

    @property
    def body(self) -> Generating | AppendBody:
        body = self.generating or self.append
        assert body
        return body

    @property
    def cache_scope(self) -> bytes:
        """Requests share cached prefixes only if they have the same API key and `cache_salt`."""
        return (self.scope + self.body.cache_salt).encode()

    @property
    def n(self) -> int:
        return body.n if (body := self.completion or self.chat) else 1

    @property
    def echoes(self) -> bool:
        return bool(self.completion and self.completion.echo)

    @property
    def logprobs(self) -> int | None:
        if self.chat:
            return self.chat.top_logprobs or 0 if self.chat.logprobs else None
        return body.logprobs if (body := self.completion or self.ask) else None

    def options(self, llm: LLM) -> dict[str, Any]:
        """The arguments of `SamplingParams`: the request's, or else the publisher's, or else OpenAI's."""
        body = self.generating
        assert body
        options = {**_OPENAI_DEFAULTS, **llm.sampling_defaults, **body.sampling_options()}
        limit = self.max_new_tokens or settings.MAX_NEW_TOKENS
        for_chat = self.max_new_tokens or settings.DEFAULT_CHAT_TOKENS
        default = for_chat if self.chat else min(_DEFAULT_COMPLETION_TOKENS, limit)
        given = self.chat.max_completion_tokens if self.chat else None, body.max_tokens, default
        if (most := next(each for each in given if each is not None)) > limit:
            raise ConfigError(f"max_tokens is {most:,}, past this server's limit of {limit:,}")
        return options | {"max_new_tokens": most, "logprobs": self.logprobs}


def prepare(llm: LLM, spec: RequestSpec) -> list[PreparedPrompt]:
    """Tokenises the prompts, decodes their images and compiles their grammar. It may run in any thread."""
    reader, sampling = llm.engine.prompts, SamplingParams(**spec.options(llm) if spec.generating else {})
    if spec.chat:
        prompts = [read_chat(reader, spec.chat)]
        if spec.chat_ids:
            (ids, starts), pictures = spec.chat_ids, (span.picture for span in prompts[0].tokens.images)
            prompts = [prompts[0]._replace(tokens=Tokens(ids, list(map(Span, starts, pictures))))]
    elif spec.completion:
        if (choices := len(spec.completion.prompts) * spec.n) > settings.MAX_CHOICES:
            raise ConfigError(f"prompts times n is {choices:,}, past the limit of {settings.MAX_CHOICES}")
        for prompt in spec.completion.prompts:
            refuse_long_text(reader, {"prompt": prompt})
        output = spec.completion.output_format()
        prompts = [reader.prepare(reader.read(each), output) for each in spec.completion.prompts]
    else:
        body = spec.append or spec.ask
        assert body
        images = read_images({f"images[{nth}]": url for nth, url in enumerate(body.images)})
        prompt = body.prompt if body.prompt or images else []  # which needs no tokenizer
        refuse_long_text(reader, {"prompt": prompt})
        piece = reader.read_piece(prompt, images, not spec.session_tail, spec.session_tail)
        prompts = [reader.prepare(piece, spec.ask.output_format() if spec.ask else OutputFormat())]
    tokens = spec.n * sum(len(each.tokens.ids) for each in prompts)
    scored = tokens * spec.echoes + spec.n * len(prompts) * sampling.max_new_tokens
    logprobs = scored * (1 + sampling.alternatives) * sampling.wants_logprobs
    for count, what in ((tokens, "prompt tokens over all choices"), (logprobs, "log-probabilities at most")):
        if count > (limit := settings.MAX_REQUEST_TOKENS):
            raise PromptError(f"the request has {count:,} {what}, past the limit of {limit:,}")
    return prompts


class ChatGeneration(Generation):
    reasoning_tokens = 0
    """Its tokens up to its last piece of reasoning. Events cannot say, since one may have several tokens."""

    def receive(self, position: int, sampled: SamplerOutput, logits: np.ndarray | None) -> None:
        known = len(self.deltas)
        super().receive(position, sampled, logits)
        if any(delta.kind == "reasoning" for delta in self.deltas[known:]):
            self.reasoning_tokens = len(self.tokens) - self.prompt_tokens


def generations(llm: LLM, spec: RequestSpec, prompts: Sequence[PreparedPrompt]) -> list[Generation]:
    """Builds `n` requests for each prompt. With a seed, a prompt's choice i gets that seed plus i."""
    body = spec.generating
    assert body
    choices = [prompt for prompt in prompts for _ in range(spec.n)]
    seeds = [
        (spec.random_seed + nth if body.seed is None else body.seed + nth % spec.n) % 2**64
        for nth in range(len(choices))
    ]
    is_scored = spec.echoes and spec.logprobs is not None
    kind = ChatGeneration if spec.chat else ScoredGeneration if is_scored else Generation
    return llm.engine.generations(choices, spec.options(llm) | {"seed": seeds}, kind)
