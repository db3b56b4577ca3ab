"""Turns the harness's requests, which are text and images, into token ids."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval.api.instance import Instance

from hla_jax.errors import PromptError
from hla_jax.evaluation.reasoning import answer_parser, opens_reasoning, thinking_setting, without_reasoning
from hla_jax.llm import LLM
from hla_jax.prompts.messages import read_conversation
from hla_jax.prompts.pictures import Picture, outline
from hla_jax.prompts.replies import NewReply
from hla_jax.prompts.tokenizer import Thinking, chat_format
from hla_jax.prompts.vocabulary import Marker

IMAGE = "<image>"
# The harness passes a chat as text. Noncharacters mark our special tokens, so those in a task stay text.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_MARKED = re.compile(f"{_OPEN}(.+?){_CLOSE}")
_PROBE = {"role": "user", "content": "any message at all"}


def origin_of(request: Instance) -> str:
    """Names a request in an error message."""
    return f"document {request.doc_id} of {request.task_name}" if request.task_name else "a request"


def media_of(request: Instance) -> Mapping[str, Any]:
    """The harness gives a request a third argument if its task has images or audio."""
    return request.args[2] if len(request.args) > 2 else {}


def image_digests(pictures: Sequence[Picture]) -> tuple[str, ...]:
    """The original size counts too, since a prompt may state it."""
    return tuple(f"{picture.size} {picture.digest.hex()}" for picture in pictures)


class HarnessPrompts:
    def __init__(self, llm: LLM, thinking: Thinking) -> None:
        reader = llm.engine.prompts
        self.tokenizer = reader.require_tokenizer("lm-evaluation-harness")
        self._reader, self._vocabulary = reader, self.tokenizer.vocabulary
        self.thinking = thinking_setting(thinking)
        markers, named = self._vocabulary.markers, self._vocabulary.named_tokens
        self.end_id = markers.get(named.get("eos_token", ""), min(llm.engine.stop_ids, default=0))
        self.prefix_id = markers.get(named.get("bos_token", ""), self.end_id)
        self.expects_chats = False
        """Until the harness asks for a chat, every character of a context is text."""

    def chat_text(self, messages: Sequence[Mapping[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is the start of the answer."""
        self.expects_chats = True
        turns = [{**each, "content": each["content"].replace(_OPEN, "")} for each in messages]
        if add_generation_prompt or turns[-1]["role"] != "assistant":
            return self._spelt(self.tokenizer.encode_chat(turns, thinking=self.thinking))
        ids = self.tokenizer.encode_chat(turns[:-1], thinking=False)
        return self._spelt(without_reasoning(self.tokenizer, ids)) + turns[-1]["content"]

    def is_chat(self, context: str) -> bool:
        return self.expects_chats and _OPEN in context

    def leads_to_reasoning(self, context: str) -> bool:
        """Whether reasoning comes before the answer, as it may even with thinking off."""
        if not self.is_chat(context):
            return False
        is_asked_for = bool(self.thinking) and context.endswith(self._around_question[1])
        return is_asked_for or opens_reasoning(self.tokenizer, self.encode(context))

    def reply_parser(self, context: str, ids: Sequence[int], reasons: bool) -> NewReply:
        """In a chat, a reply's text and its stop strings leave out the reasoning and the format's tags."""
        if not self.is_chat(context):
            return self._reader.plain_reply
        if opens_reasoning(self.tokenizer, ids):
            return answer_parser(self.tokenizer, ids)
        conversation = read_conversation([_PROBE], None, reasons and self.thinking, (), outline)
        return functools.partial(chat_format(self.tokenizer).reply, conversation, ids)

    def pictures(self, request: Instance) -> list[Picture]:
        media = media_of(request)
        if "audio" in media:
            raise PromptError(f"{origin_of(request)} has audio, and models here take only text and images")
        given = media.get("visual")
        sources = given if isinstance(given, list | tuple) else [given]
        where = f"an image of {origin_of(request)}"
        return [self._reader.picture(_image_source(each), where) for each in sources if each is not None]

    def context(self, request: Instance, images: int) -> str:
        """Returns the context with a placeholder for each image. If it has none, they go before the text."""
        context: str = request.args[0]
        if not images or (places := context.count(IMAGE)) == images:
            return context
        if places:
            message = f"{origin_of(request)} has {places} {IMAGE} for {images} images"
            if places > images:
                message += ". The harness passes no images for few-shot examples, so use none"
            raise PromptError(message)
        start = self._start_of_last_question(context) if self.is_chat(context) else 0
        return context[:start] + IMAGE * images + context[start:]

    def encode(
        self, context: str, pictures: Sequence[Picture] = (), continuation: str = "", starts: bool = True
    ) -> list[int]:
        """Returns ids with one placeholder for each picture. `starts` puts BOS before a plain text."""
        pieces = self._pieces(context, pictures)
        pieces[-1] += continuation
        if self.is_chat(context):  # its text already has the start tokens, and the spaces that they add
            return [token for piece in pieces for token in self._vocabulary.encode([piece], continues=True)]
        ids = self._vocabulary.encode(pieces)
        return self.tokenizer.start_ids + ids if starts else ids

    def split_choices(
        self, context: str, continuations: Sequence[str], pictures: Sequence[Picture] = ()
    ) -> tuple[list[int], list[list[int]], bool]:
        """Returns the ids that a question's choices share, those of each choice, and whether any merged.

        A choice is tokenised with its context. If it changes the context's last tokens, all the choices
        are scored from before that change, so that their likelihoods stay comparable.
        """
        if self.is_chat(context):
            ids = self.encode(context, pictures)
            context += self._spelt(without_reasoning(self.tokenizer, ids)[len(ids) :])
        if context:
            stem = context.rstrip()  # a space belongs to the word after it
            own = self.encode(stem, pictures)
            wholes = [self.encode(stem, pictures, context[len(stem) :] + each) for each in continuations]
        else:
            own, wholes = [], [self.encode(each, starts=False) for each in continuations]
        # An empty choice says that the text ends here.
        wholes = [[*whole, self.end_id] if whole == own[: len(whole)] else whole for whole in wholes]
        shared = len(os.path.commonprefix([own, *wholes]))  # noqa: RUF071  # these are no paths
        return own[:shared] or [self.prefix_id], [whole[shared:] for whole in wholes], shared < len(own)

    def _pieces(self, context: str, pictures: Sequence[Picture]) -> list[str]:
        """Splits a context into text and markers. The last piece is text."""
        pieces: list[str] = []
        waiting = iter(pictures)
        for nth, part in enumerate(_MARKED.split(context) if self.is_chat(context) else [context]):
            if nth % 2 and part in self._vocabulary.markers:
                pieces.append(Marker(part))
                continue
            first, *later = part.split(IMAGE) if pictures else [part]
            pieces.append(first)
            for text in later:
                picture = next(waiting)
                pieces += [*picture.format.pieces(picture), text]
        return pieces

    def _start_of_last_question(self, context: str) -> int:
        """Returns where the text of a chat's last user message begins, by the markers around such a text."""
        before, after = self._around_question
        opening, closing = before[before.rfind(_OPEN) :], after[: after.find(_CLOSE) + 1]
        end = context.rfind(after) if after in context else context.rfind(closing)
        return context.rindex(opening, 0, end) + len(opening)

    @functools.cached_property
    def _around_question(self) -> tuple[str, str]:
        """What the chat format writes before a user's message, and from there up to the reply."""
        before, _, after = self.chat_text([_PROBE]).partition(_PROBE["content"])
        return before, after

    def _spelt(self, ids: Sequence[int]) -> str:
        """Decodes a chat. Unlike `decode`, it keeps the spaces that the tokenizer put before texts."""
        names = self._vocabulary.marker_names
        pieces = (
            f"{_OPEN}{names[token]}{_CLOSE}".encode()
            if token in names
            else self._vocabulary.token_bytes(token, skip_special=False)
            for token in ids
        )
        return b"".join(pieces).decode(errors="replace")


def _image_source(image: Any) -> Any:
    """An image that `datasets` has not decoded is a dict."""
    return image.get("bytes") or image.get("path") if isinstance(image, Mapping) else image
