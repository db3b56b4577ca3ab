"""Turns what callers pass as a prompt into checked token ids and pictures."""

import functools
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from hla_jax.errors import ConfigError, PromptError, brief, is_integer
from hla_jax.prompts.constraints import Grammar, GrammarCompiler
from hla_jax.prompts.lark import Lark
from hla_jax.prompts.messages import is_list, listed_images, read_conversation
from hla_jax.prompts.output_format import FREE, OutputFormat
from hla_jax.prompts.pictures import ImageFormat, Picture
from hla_jax.prompts.replies import NewReply, Reply
from hla_jax.prompts.tokenizer import FILES, Tokenizer, chat_format

Prompt = str | Sequence[int] | np.ndarray
Prompts = list[str] | tuple[str, ...] | Sequence[Sequence[int] | np.ndarray] | list[Prompt]
"""A batch of prompts. `Sequence[Prompt]` would also match a single string."""

# No token is this long, so longer text can be refused without tokenising it.
_CHARACTERS_PER_TOKEN = 1024
_log = logging.getLogger("hla_jax")


def is_batch(prompt: Any) -> bool:
    if hasattr(prompt, "ndim"):
        return prompt.ndim == 2 or (
            prompt.ndim == 1 and getattr(prompt.dtype, "kind", "i") in "OUT" and is_batch(list(prompt))
        )
    if not isinstance(prompt, list | tuple) or not prompt:
        return False
    return isinstance(prompt[0], Sequence) or getattr(prompt[0], "ndim", 0) > 0


class Span(NamedTuple):
    """A picture, whose tokens begin at position `start`."""

    start: int
    picture: Picture

    @property
    def stop(self) -> int:
        return self.start + self.picture.tokens


class Tokens(NamedTuple):
    """A prompt as the engine takes it, with a placeholder for each feature of each picture."""

    ids: list[int]
    images: Sequence[Span] = ()


class PreparedPrompt(NamedTuple):
    """A prompt, with the parser of its reply and the compiled grammar that the reply must follow."""

    tokens: Tokens
    new_reply: NewReply
    grammar: Grammar | None = None


def images_by_prompt(images: Any, prompts: int) -> Sequence[Any]:
    """Returns each prompt's images. `images` must have an entry for each prompt, or be empty."""
    if images is None or (is_list(images) and not images):
        return [()] * prompts
    if not is_list(images) or len(images) != prompts:
        given = f"{len(images)} entries" if is_list(images) else "a single image"
        raise PromptError(f"for {prompts} prompts, `images` needs a list of images for each, not {given}")
    return images


@dataclass(frozen=True)
class PromptReader:
    family: str
    tokenizer: Tokenizer | None
    image_format: ImageFormat | None
    vocab_size: int
    max_positions: int
    context_limit: int  # the model's limit, or the KV cache's if that is lower
    tokens_by_tier: tuple[int, int, int] = (0, 0, 0)
    ranks: int = 1  # those of `dp`. Each has these tokens, and a sequence lives on one

    @property
    def max_patches(self) -> int:
        """An upper bound on the patches of a picture that fits in a prompt."""
        if self.image_format is None:
            return 0
        vision = self.image_format.vision
        return min(self.image_format.max_patches, self.context_limit * vision.merge**2 * vision.clip_frames)

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise PromptError(
                f"{purpose} needs a tokenizer, and this checkpoint has no {FILES}; use token ids"
            )
        return self.tokenizer

    def require_length(self, tokens: int) -> None:
        if tokens > self.max_positions:
            raise PromptError(
                f"the prompt has {tokens:,} tokens, past the model's limit of {self.max_positions}"
            )
        if tokens > self.context_limit:
            sizes = "{:,} on the device, {:,} on the host and {:,} on the disk".format(*self.tokens_by_tier)
            if self.ranks > 1:
                sizes += f", since dp={self.ranks} splits the cache and a sequence must fit one rank's part"
            raise PromptError(
                f"the prompt has {tokens:,} tokens, past the cache's limit of {self.context_limit}: {sizes}; "
                "raise device_tokens or host_tokens, or give a disk_dir with room"
            )

    def picture(self, source: Any, where: str) -> Picture:
        if self.image_format is None:
            raise PromptError(f"{where} was given, but this {self.family} model takes text only")
        return self.image_format.prepare(source, where)

    def pictures(self, images: Any) -> list[Picture]:
        pictures, tokens = [], 0
        for index, image in enumerate(listed_images(images)):
            pictures.append(self.picture(image, f"images[{index}]"))
            self.require_length(tokens := tokens + pictures[-1].tokens)
        return pictures

    def read(self, prompt: Any, images: Any = ()) -> Tokens:
        if not (tokens := self.read_piece(prompt, images, is_first=True)).ids:
            raise PromptError("the prompt is empty")
        return tokens

    def read_piece(self, prompt: Any, images: Any, is_first: bool, after: Sequence[int] = ()) -> Tokens:
        """Reads one part of a prompt. Only the first gets the start tokens. `after` holds the earlier ids."""
        pictures = self.pictures(images)
        if isinstance(prompt, str):
            starts = is_first and (prompt or pictures)
            start = self.require_tokenizer("a text prompt").start_ids if starts else []
            prompt = start + self._encode(prompt, pictures, None if is_first else after)
        return self._expand_placeholders(self.ids(prompt), pictures)

    def read_chat(
        self,
        messages: Any,
        tools: Any = None,
        thinking: Any = None,
        images: Any = (),
        *,
        output: OutputFormat = FREE,
        **instructions: Any,
    ) -> PreparedPrompt:
        """Reads a conversation. `instructions` are the keyword arguments of `read_conversation`."""
        chat = chat_format(self.require_tokenizer("chat"))
        conversation = read_conversation(messages, tools, thinking, images, self.picture, **instructions)
        if output.given and conversation.response_format.output.given:
            raise ConfigError(f"response_format and {output.given[0]} cannot be combined; give one")
        parts = (part for message in conversation.messages for part in message.parts)
        pictures = [part for part in parts if isinstance(part, Picture)]
        ids = chat.encode(conversation)
        if self.image_format and (written := ids.count(self.image_format.placeholder_id)) != len(pictures):
            raise PromptError(
                f"the messages have {len(pictures)} images, but the chat format wrote {written}"
            )
        tokens, grammar = self.read(ids, pictures), None
        output = output if output.given else conversation.response_format.output
        if output.given or conversation.choice.needs_grammar:
            grammar = self._grammars.compile(*chat.grammar(conversation, ids, output))
        return PreparedPrompt(tokens, functools.partial(chat.reply, conversation, ids), grammar)

    def prepare(self, tokens: Tokens, output: OutputFormat = FREE) -> PreparedPrompt:
        """Prepares a prompt that is continued as plain text."""
        if not output.given:
            return PreparedPrompt(tokens, self.plain_reply)
        lark = Lark(self.require_tokenizer(output.given[0]).vocabulary.markers)
        return PreparedPrompt(
            tokens, self.plain_reply, self._grammars.compile(lark.definition(output.rule(lark)))
        )

    def warm_up(self) -> None:
        """Indexes the vocabulary for grammars, which would otherwise hold up the first that is compiled."""
        if self.tokenizer:
            self._grammars.tokenizer()

    @functools.cached_property
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.require_tokenizer("a grammar").vocabulary, self.vocab_size)

    def plain_reply(self, stop: Sequence[str]) -> Reply:
        return Reply(self.tokenizer.vocabulary if self.tokenizer else None, stop)

    def _encode(self, text: str, pictures: Sequence[Picture], after: Sequence[int] | None) -> list[int]:
        """Tokenises a text's start, or what comes `after` some ids, which may be unknown."""
        vocabulary, pieces = self.require_tokenizer("a text prompt").vocabulary, self._pieces(text, pictures)
        if after is None or (after and tuple(after[: len(vocabulary.start_ids) + 1]) == vocabulary.start_ids):
            return vocabulary.encode(pieces)
        return vocabulary.encode_after(after[-1] if after else -1, pieces)

    def _pieces(self, text: str, pictures: Sequence[Picture]) -> list[str]:
        """Placeholders count only if there are pictures, which go first if there is no placeholder."""
        if len(text) > _CHARACTERS_PER_TOKEN * self.context_limit:
            raise PromptError(
                f"the prompt has {len(text):,} characters, past the limit of {self.context_limit} tokens"
            )
        if not pictures and self.image_format and (spelling := self.image_format.spellings[-1]) in text:
            _log.warning("The prompt has %s but no images, so that is read as text.", spelling)
        if not pictures or not self.image_format:
            return [text]
        first, *rest = re.split("|".join(map(re.escape, self.image_format.spellings)), text)
        if not rest:
            first, rest = "", [""] * (len(pictures) - 1) + [text]
        _require_count(len(rest), self.image_format.spellings[-1], len(pictures))
        pieces = [first]
        for picture, after in zip(pictures, rest, strict=True):
            pieces += [*self.image_format.pieces(picture), after]
        return pieces

    def _expand_placeholders(self, ids: list[int], pictures: Sequence[Picture]) -> Tokens:
        if self.image_format is None:
            return Tokens(ids)
        placeholder = self.image_format.placeholder_id
        _require_count(ids.count(placeholder), f"id {placeholder}", len(pictures))
        self.require_length(len(ids) + sum(picture.tokens - 1 for picture in pictures))
        expanded: list[int] = []
        spans, start = [], 0
        for picture in pictures:
            place = ids.index(placeholder, start)
            expanded += ids[start:place]
            spans.append(Span(len(expanded), picture))
            expanded += [placeholder] * picture.tokens
            start = place + 1
        return Tokens(expanded + ids[start:], spans)

    def ids(self, prompt: Any, after: Sequence[int] | None = None) -> list[int]:
        """Returns the checked ids of a prompt, which may come `after` others, with nothing added."""
        if isinstance(prompt, str):
            prompt = self._encode(prompt, (), after)
        elif getattr(prompt, "ndim", None) == 1:
            prompt = prompt.tolist()
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
            raise PromptError(f"a prompt is a string or a sequence of token ids, not {brief(prompt)}")
        self.require_length(len(prompt))
        return [
            token if type(token) is int and 0 <= token < self.vocab_size else self._checked_id(token, at)
            for at, token in enumerate(prompt)
        ]

    def _checked_id(self, token: Any, position: int) -> int:
        token = token.item() if getattr(token, "ndim", None) == 0 else token
        if not is_integer(token):
            hint = "; give messages to chat()" if isinstance(token, Mapping) else ""
            raise PromptError(f"{brief(token)}, at position {position}, is not a token id{hint}")
        if not 0 <= token < self.vocab_size:
            raise PromptError(
                f"token id {token}, at position {position}, is outside the vocabulary of {self.vocab_size}"
            )
        return int(token)


def _require_count(placeholders: int, spelling: str, images: int) -> None:
    if placeholders != images:
        raise PromptError(
            f"the number of images, {images}, differs from that of the prompt's placeholders ({spelling}), "
            f"{placeholders}; one stands for each image"
        )
