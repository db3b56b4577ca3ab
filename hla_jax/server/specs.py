"""Turns a validated body into engine requests, identically in every process of a mesh."""

import re
import secrets
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, Field

from hla_jax.engine.requests import Generation, ScoredGeneration
from hla_jax.engine.sampling_params import SamplingParams
from hla_jax.errors import ConfigError, PromptError
from hla_jax.llm import LLM
from hla_jax.prompts.image_files import data_url_bytes, pixel_count
from hla_jax.prompts.inputs import PreparedPrompt, Span, Tokens
from hla_jax.server import settings
from hla_jax.server.bodies import AppendBody, AskBody, ChatBody, CompletionBody, Generating, ImagePart

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's
_CHUNK_CHARACTERS, _SLACK_TOKENS = 1 << 17, 64


class RequestSpec(BaseModel):
    """A request as it is broadcast to all processes. Exactly one of the four bodies is set."""

    completion: CompletionBody | None = None
    chat: ChatBody | None = None
    append: AppendBody | None = None
    ask: AskBody | None = None
    scope: str
    max_new_tokens: int
    session: str | None = None
    starts_session: bool = False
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
    def changes_session(self) -> bool:
        return bool(self.append or (self.ask and self.ask.keep))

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

    def options(self) -> dict[str, Any]:
        """The arguments of `SamplingParams`, except the seed."""
        body = self.generating
        assert body
        default = self.max_new_tokens if self.chat else min(_DEFAULT_COMPLETION_TOKENS, self.max_new_tokens)
        given = self.chat.max_completion_tokens if self.chat else None, body.max_tokens, default
        if (most := next(each for each in given if each is not None)) > self.max_new_tokens:
            raise ConfigError(f"max_tokens is {most:,}, past this server's limit of {self.max_new_tokens:,}")
        names = {"temperature", "top_p", "top_k", "stop", "ignore_eos"}
        return body.model_dump(include=names) | {"max_new_tokens": most, "logprobs": self.logprobs}


def prepare(llm: LLM, spec: RequestSpec) -> list[PreparedPrompt]:
    """Tokenises the prompts and decodes their images. It is slow, and may run in any thread."""
    reader, sampling = llm.engine.prompts, SamplingParams(**spec.options() if spec.generating else {})
    if spec.chat:
        prompts = [_chat_prompt(llm, spec.chat)]
        if spec.chat_ids:
            (ids, starts), pictures = spec.chat_ids, (span.picture for span in prompts[0].tokens.images)
            prompts = [prompts[0]._replace(tokens=Tokens(ids, list(map(Span, starts, pictures))))]
    elif spec.completion:
        if (choices := len(spec.completion.prompts) * spec.n) > settings.MAX_CHOICES:
            raise ConfigError(f"prompts times n is {choices:,}, past the limit of {settings.MAX_CHOICES}")
        for prompt in spec.completion.prompts:
            _refuse_long_text(llm, [prompt])
        prompts = [reader.prepare(reader.read(each)) for each in spec.completion.prompts]
    else:
        body = spec.append or spec.ask
        assert body
        images = _images({f"images[{nth}]": url for nth, url in enumerate(body.images)})
        prompt = body.prompt if body.prompt or images else []  # which needs no tokenizer
        _refuse_long_text(llm, [prompt])
        piece = reader.read_piece(prompt, images, spec.starts_session)
        prompts = [reader.prepare(piece)]
    tokens = spec.n * sum(len(each.tokens.ids) for each in prompts)
    scored = tokens * spec.echoes + spec.n * len(prompts) * sampling.max_new_tokens
    logprobs = scored * (1 + sampling.alternatives) * sampling.wants_logprobs
    for count, what in ((tokens, "prompt tokens over all choices"), (logprobs, "log-probabilities at most")):
        if count > (limit := settings.MAX_REQUEST_TOKENS):
            raise PromptError(f"the request has {count:,} {what}, past the limit of {limit:,}")
    return prompts


def generations(llm: LLM, spec: RequestSpec, prompts: Sequence[PreparedPrompt]) -> list[Generation]:
    """Builds `n` requests for each prompt. With a seed, a prompt's choice i gets that seed plus i."""
    body = spec.generating
    assert body
    choices = [prompt for prompt in prompts for _ in range(spec.n)]
    seeds = [
        (spec.random_seed + nth if body.seed is None else body.seed + nth % spec.n) % 2**64
        for nth in range(len(choices))
    ]
    kind = ScoredGeneration if spec.echoes and spec.logprobs is not None else Generation
    return llm.engine.generations(choices, spec.options() | {"seed": seeds}, kind)


def _chat_prompt(llm: LLM, body: ChatBody) -> PreparedPrompt:
    urls = {
        f"messages[{nth}].content[{place}]": part.image_url.url
        for nth, message in enumerate(body.messages)
        for place, part in enumerate(message.content if isinstance(message.content, list) else ())
        if isinstance(part, ImagePart)
    }
    for_text = (each.content if isinstance(each.content, list) else [each.content] for each in body.messages)
    _refuse_long_text(llm, [getattr(part, "text", part) for parts in for_text for part in parts])
    images, messages = iter(_images(urls)), [each.model_dump(exclude_none=True) for each in body.messages]
    for message in messages:
        if isinstance(parts := message.get("content"), list):
            parts[:] = [p if p["type"] == "text" else {"type": "image", "image": next(images)} for p in parts]
    thinking = False if body.reasoning_effort == "none" else body.reasoning_effort
    tools = None if body.tool_choice == "none" else body.tools
    return llm.engine.prompts.read_chat(messages, tools, thinking, strict_thinking=True)


def _refuse_long_text(llm: LLM, parts: Sequence[Any]) -> None:
    """Rejects text past the context limit early. The library would tokenise all of it first."""
    texts, count = [part for part in parts if isinstance(part, str)], 0
    if llm.tokenizer is None or sum(map(len, texts)) <= llm.context_limit + _CHUNK_CHARACTERS:
        return
    for text in texts:
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            count += len(llm.tokenizer.encode(text[start : start + _CHUNK_CHARACTERS])) - _SLACK_TOKENS
            if count > llm.context_limit:
                raise PromptError(f"the prompt has more tokens than the limit of {llm.context_limit:,}")


def _images(urls: dict[str, str]) -> list[bytes]:
    """Decodes data URLs to bytes, because the library would open a string as a path."""
    if len(urls) > settings.MAX_IMAGES:
        raise PromptError(f"the request has {len(urls):,} images, past the limit of {settings.MAX_IMAGES}")
    images = {where: _data_of(url, where) for where, url in urls.items()}
    if (pixels := sum(map(pixel_count, images.values(), images))) > (limit := settings.MAX_IMAGE_PIXELS):
        raise PromptError(f"the images have {pixels:,} pixels together, past the limit of {limit:,}")
    return list(images.values())


def _data_of(url: str, where: str) -> bytes:
    if not re.match(r"(?i)\s*data:[^,]{0,200};base64,", url):
        raise PromptError(
            f"{where} must be a data URL in base64; this server opens no other URL, and no path"
        )
    return data_url_bytes(url, where)
