"""Turns a body's text, messages and images into prompts, and refuses early what cannot fit."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from hla_jax.errors import ConfigError, PromptError
from hla_jax.prompts.image_files import data_url_bytes, pixel_count
from hla_jax.prompts.inputs import PreparedPrompt, PromptReader
from hla_jax.prompts.output_format import OutputFormat
from hla_jax.server import settings
from hla_jax.server.messages import ChatPrompt, ImagePart, Message

_CHUNK_CHARACTERS, _UNCHECKED_CHARACTERS, _SLACK_TOKENS = 1 << 15, 1 << 17, 16
_KEEP_REASONING = {"preserve_thinking": True, "clear_thinking": False}  # Qwen's switch, and GLM's


def read_chat(reader: PromptReader, body: ChatPrompt, add_generation_prompt: bool = True) -> PreparedPrompt:
    """Renders and tokenises a request's messages and tools."""
    keeps_all = body.thinking and body.thinking.keeps_all
    kwargs = (_KEEP_REASONING if keeps_all else {}) | (body.chat_template_kwargs or {})
    messages = [each.model_dump(exclude_none=True) for each in body.messages]
    last_question = max((nth for nth, each in enumerate(body.messages) if each.role == "user"), default=0)
    earlier = [
        each for each in messages[:last_question] if each.get("reasoning_content") or each.get("reasoning")
    ]
    if earlier and not _keeps_reasoning(reader, body.effort, kwargs):
        if keeps_all:
            raise ConfigError(
                "thinking.keep is 'all', but this model's chat template drops earlier reasoning"
            )
        for message in earlier:  # so that it does not count towards the limit
            message["reasoning_content"] = message["reasoning"] = None
    given = body.model_dump(include={"tool_choice", "response_format"}, exclude_none=True, by_alias=True)
    texts = {f"messages[{nth}]": "".join(_texts(each)) for nth, each in enumerate(messages)}
    refuse_long_text(
        reader, texts | {"tools": _as_text(body.tools), "chat_template_kwargs": _as_text(kwargs)}
    )
    _put_images(body.messages, messages)
    has_format = body.response_format and body.response_format.type != "text"
    return reader.read_chat(
        messages,
        body.tools,
        body.effort,
        **given,
        parallel_tool_calls=body.parallel_tool_calls,
        template_kwargs=kwargs,
        strict_thinking=True,
        add_generation_prompt=add_generation_prompt,
        output=OutputFormat() if has_format else body.output_format(),
    )


def refuse_long_text(reader: PromptReader, parts: Mapping[str, Any]) -> None:
    """Refuses strings that together pass the context limit, after counting no more than that many tokens.

    The library would tokenise them whole, with hundreds of bytes for each character.
    """
    texts = {name: part for name, part in parts.items() if isinstance(part, str)}
    text, count, limit = "".join(texts.values()), 0, reader.context_limit
    if reader.tokenizer is None or len(text) <= limit + _UNCHECKED_CHARACTERS:
        return
    for start in range(0, len(text), _CHUNK_CHARACTERS):
        count += len(reader.tokenizer.encode(text[start : start + _CHUNK_CHARACTERS])) - _SLACK_TOKENS
        if count > limit:
            name = max(texts, key=lambda each: len(texts[each]))
            size = f"{name} has {len(texts[name]):,} characters"
            raise PromptError(f"the prompt has more tokens than the limit of {limit:,}; {size}")


def read_images(urls: Mapping[str, str]) -> list[bytes]:
    """Decodes data URLs to bytes, because the library would open a string as a path."""
    if len(urls) > settings.MAX_IMAGES:
        raise PromptError(f"the request has {len(urls):,} images, past the limit of {settings.MAX_IMAGES}")
    images = {where: _data_of(url, where) for where, url in urls.items()}
    if (pixels := sum(map(pixel_count, images.values(), images))) > (limit := settings.MAX_IMAGE_PIXELS):
        raise PromptError(f"the images have {pixels:,} pixels together, past the limit of {limit:,}")
    return list(images.values())


def _keeps_reasoning(reader: PromptReader, thinking: bool | str | None, kwargs: dict[str, Any]) -> bool:
    """Whether the chat format writes the reasoning of turns before the last user message."""
    refuse_long_text(reader, {"chat_template_kwargs": _as_text(kwargs)})
    question, lengths = {"role": "user", "content": "a"}, set()
    for reasoning in ("a", "a b c"):
        turns = [question, {"role": "assistant", "content": "a", "reasoning_content": reasoning}, question]
        prompt = reader.read_chat(turns, None, thinking, template_kwargs=kwargs, strict_thinking=True)
        lengths.add(len(prompt.tokens.ids))
    return len(lengths) > 1


def _texts(message: Mapping[str, Any]) -> Iterator[str]:
    """Yields everything in a message that a chat format may write, except its images."""
    for key in ("name", "tool_call_id", "tools"):
        yield _as_text(message.get(key))
    yield message.get("reasoning_content") or message.get("reasoning") or ""
    content = message.get("content", "")
    yield from [content] if isinstance(content, str) else (part.get("text", "") for part in content)
    for call in message.get("tool_calls", ()):
        yield from map(_as_text, (call.get("id"), *call["function"].values()))


def _as_text(value: Any) -> str:
    if not value or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _put_images(given: list[Message], messages: list[dict[str, Any]]) -> None:
    urls = {
        (nth, place): part.url
        for nth, message in enumerate(given)
        for place, part in enumerate(message.content if isinstance(message.content, list) else ())
        if isinstance(part, ImagePart)
    }
    images = read_images({f"messages[{nth}].content[{place}]": url for (nth, place), url in urls.items()})
    for (nth, place), image in zip(urls, images, strict=True):
        messages[nth]["content"][place] = {"type": "image", "image": image}


def _data_of(url: str, where: str) -> bytes:
    if not re.match(r"(?i)\s*data:[^,]{0,200};base64,", url):
        raise PromptError(
            f"{where} must be a data URL in base64; this server opens no other URL, and no path"
        )
    return data_url_bytes(url, where)
