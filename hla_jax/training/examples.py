"""Turns chats, texts and token ids into checked examples, each with a mask of the tokens to learn."""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from hla_jax.errors import HlaError, PromptError, brief, is_integer, require_integer
from hla_jax.llm import LLM
from hla_jax.prompts.inputs import PromptReader, Span, Tokens
from hla_jax.prompts.messages import is_list, listed_images, read_conversation
from hla_jax.prompts.pictures import Picture
from hla_jax.training.rows import Row, rows_of
from hla_jax.training.turns import Transcript, TurnFinder, end_of_text

IGNORED_LABEL = -100  # as in transformers
_FIELDS = {
    "messages": ("tools", "thinking", "template_kwargs", "images"),
    "text": ("images",),
    "input_ids": ("labels", "attention_mask", "images"),
}
_MESSAGE_FIELDS = {
    *("role", "content", "name", "reasoning", "reasoning_content"),
    *("tool", "tools", "tool_calls", "tool_call_id", "id"),
}
_MAX_PROBLEMS = 10
_log = logging.getLogger("hla_jax")


class Example(NamedTuple):
    """One sequence to train on."""

    ids: Int[np.ndarray, " tokens"]
    mask: Bool[np.ndarray, " tokens"]
    """Which tokens the model learns to predict. The first is never among them."""
    images: Sequence[Span] = ()


def read_examples(llm: LLM, examples: Any, max_tokens: int | None = None) -> list[Example]:
    """Tokenises a list of chats, texts or token ids, or the `Path` of a JSON Lines file.

    In a chat, only the assistant's turns are learnt. It gives several examples if its template rewrites
    earlier turns. Bad rows, and those of more than `max_tokens`, are refused together by index or line.
    """
    prompts, rows = llm.engine.prompts, rows_of(examples)
    if max_tokens is not None:
        require_integer("sequence_length", max_tokens, 2)
    # Training needs no room in the engine's KV cache.
    reader = _Reader(dataclasses.replace(prompts, context_limit=prompts.max_positions), llm.engine.stop_ids)
    read, problems = [], []
    for row in rows:
        try:
            read += [_checked(example, max_tokens) for example in reader.read(row)]
        except HlaError as error:
            if not isinstance(error, ValueError):  # the checkpoint's fault, not the row's
                raise
            problems.append(f"{row.name}: {error}")
    if problems:
        more = [f"and {len(problems) - _MAX_PROBLEMS:,} more"] * (len(problems) > _MAX_PROBLEMS)
        raise PromptError("\n".join(problems[:_MAX_PROBLEMS] + more))
    if reader.unused:
        _log.warning("These fields of the training data are not used: %s.", brief(sorted(reader.unused)))
    return read


class _Reader:
    def __init__(self, prompts: PromptReader, stop_ids: Collection[int]) -> None:
        self._prompts, self._stop_ids = prompts, stop_ids
        self.unused: set[str] = set()

    def read(self, row: Row) -> list[Example]:
        fields = _fields(row.content)
        kinds = [kind for kind in _FIELDS if kind in fields]
        if len(kinds) != 1:
            hint = "; a chat is a list of messages" if "role" in fields else ""
            raise PromptError(
                f"a row needs one of messages, text and input_ids, and has {brief(list(fields))}{hint}"
            )
        if "labels" in fields and kinds != ["input_ids"]:
            raise PromptError(f"labels go with input_ids, not with {kinds[0]}")
        self.unused |= fields.keys() - {*kinds, *_FIELDS[kinds[0]], "id"}
        images = listed_images(fields.get("images"))
        pictures = [_beside(row.folder, image) for image in images]
        if "messages" in fields:
            return self._chat(fields, pictures, row.folder)
        return [self._text(fields["text"], pictures) if "text" in fields else self._ids(fields, pictures)]

    def _text(self, text: Any, images: list[Any]) -> Example:
        if not isinstance(text, str) or not text.strip():
            raise PromptError(f"text must be a string that is not blank, not {brief(text)}")
        ids, spans = self._prompts.read(text, images)
        ids = ids + end_of_text(self._prompts.require_tokenizer("a text"))
        self._prompts.require_length(len(ids))
        return _example(Tokens(ids, spans), np.ones(len(ids) - _added_by(spans), bool))

    def _ids(self, fields: Mapping[str, Any], images: list[Any]) -> Example:
        if isinstance(fields["input_ids"], str):
            raise PromptError(f"input_ids must be a list of token ids, not {brief(fields['input_ids'])}")
        ids = self._prompts.ids(fields["input_ids"])
        labels = _aligned(fields, "labels", ids)
        for at, (token, label) in enumerate(zip(ids, labels, strict=True)):
            if label not in (token, IGNORED_LABEL):
                raise PromptError(
                    f"labels[{at}] is {label}, but must be the token there, {token}, or {IGNORED_LABEL}"
                )
        attended = _aligned(fields, "attention_mask", [1] * len(ids))
        if odd := set(attended) - {0, 1}:  # some tools number packed examples in it
            raise PromptError(f"attention_mask has {min(odd)}, not 0 or 1; give each example its own row")
        real = np.array(attended, bool)
        tokens = self._prompts.read(np.array(ids, int)[real], images)
        return _example(tokens, np.array(labels)[real] != IGNORED_LABEL)

    def _chat(self, fields: Mapping[str, Any], images: list[Any], folder: Path | None) -> list[Example]:
        tokenizer, messages = self._prompts.require_tokenizer("a chat"), fields["messages"]
        conversation = read_conversation(
            *(messages, fields.get("tools"), fields.get("thinking"), images),
            lambda source, where: self._prompts.picture(_beside(folder, source), where),
            template_kwargs=fields.get("template_kwargs"),
        )
        names = {str(name) for each in messages for name, value in each.items() if value is not None}
        self.unused |= {f"a message's {x}" for x in names - _MESSAGE_FIELDS if x.strip().lower() != "weight"}
        weights = [_fields(each).get("weight", 1) for each in messages]
        if odd := [at for at, x in enumerate(weights) if getattr(x, "ndim", 0) or x not in (0, 1)]:
            raise PromptError(f"messages[{odd[0]}].weight must be 0 or 1, not {brief(weights[odd[0]])}")
        for at, message in enumerate(conversation.messages):
            is_silent = not (any(message.parts) or message.calls or message.reasoning)
            if message.role == "assistant" and weights[at] and is_silent:
                raise PromptError(f"messages[{at}] has no content")
        skipped = [at for at, weight in enumerate(weights) if not weight]
        if not (transcripts := TurnFinder(tokenizer, self._stop_ids, conversation).transcripts(skipped)):
            raise PromptError("the chat has no reply of the assistant to learn from")
        return list(map(self._transcribed, transcripts))

    def _transcribed(self, transcript: Transcript) -> Example:
        mask = np.zeros(len(transcript.ids), bool)
        for reply in transcript.replies:
            mask[reply.start : reply.stop] = True
        parts = (part for message in transcript.messages for part in message.parts)
        pictures = [part for part in parts if isinstance(part, Picture)]
        return _example(self._prompts.read(transcript.ids, pictures), mask)


def _fields(content: Any) -> dict[str, Any]:
    """Returns a row as a dict. A field that is null counts as absent, as in a table of mixed rows."""
    if isinstance(content, PromptError):
        raise content
    if isinstance(content, Mapping):
        given = [(str(name).strip().lower(), value) for name, value in content.items() if value is not None]
        if len(fields := dict(given)) < len(given):
            raise PromptError(f"a field is given twice among {brief(list(content))}")
        return fields
    if isinstance(content, str):
        return {"text": content}
    if isinstance(content, range):
        return {"input_ids": list(content)}
    if not is_list(content) and getattr(content, "ndim", None) != 1:
        raise PromptError(f"a row is a chat, a text, a list of token ids or a dict, not {brief(content)}")
    if len(content) and isinstance(content[0], Mapping):
        return {"messages": list(content)}
    return {"input_ids": content}


def _aligned(fields: Mapping[str, Any], name: str, default: list[int]) -> list[int]:
    """Returns a field that has an integer for each token."""
    given = fields.get(name, default)
    values = given.tolist() if hasattr(given, "tolist") else given
    if (
        not is_list(values)
        or len(values) != len(default)
        or not all(isinstance(x, int) or is_integer(x) for x in values)
    ):
        raise PromptError(f"{name} must be {len(default):,} integers, one for each token, not {brief(given)}")
    return list(values)


def _beside(folder: Path | None, image: Any) -> Any:
    """Resolves the path of an image that a file names. Data URLs and the like stay as they are."""
    is_path = (
        folder and isinstance(image, str) and not image.startswith(("data:", "~")) and "://" not in image
    )
    return folder / image.replace("\\", "/") if folder and is_path else image


def _added_by(images: Sequence[Span]) -> int:
    return sum(span.picture.tokens - 1 for span in images)


def _example(tokens: Tokens, mask: np.ndarray) -> Example:
    """`mask` has one entry for each image, whose tokens are never predicted."""
    for span in tokens.images:
        mask = np.concatenate(
            [mask[: span.start], np.zeros(span.picture.tokens, bool), mask[span.start + 1 :]]
        )
    mask[0] = False
    return Example(np.array(tokens.ids, np.int32), mask, tuple(tokens.images))


def _checked(example: Example, max_tokens: int | None) -> Example:
    if not example.mask.any():
        raise PromptError("it has no token to predict; the first of a sequence does not count")
    if max_tokens and len(example.ids) > max_tokens:
        raise PromptError(f"it has {len(example.ids):,} tokens, and sequence_length is {max_tokens:,}")
    return example
