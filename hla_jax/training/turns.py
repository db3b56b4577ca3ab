"""Finds the tokens that the assistant writes in a chat, for any chat format.

Each turn is rendered as `chat` would meet it: the prompt of the messages before it, and then the reply up to
its stop token. Turns share a sequence only where the format leaves the earlier ones as they were.
"""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hla_jax.errors import PromptError
from hla_jax.prompts.messages import Conversation, Message
from hla_jax.prompts.template_messages import with_single_calls
from hla_jax.prompts.tokenizer import Tokenizer, chat_format


class Transcript(NamedTuple):
    ids: list[int]
    """With one placeholder for each image."""
    replies: list[range]
    """The places of the assistant's tokens."""
    messages: list[Message]


@dataclasses.dataclass(frozen=True)
class TurnFinder:
    tokenizer: Tokenizer
    stop_ids: Collection[int]
    conversation: Conversation

    def transcripts(self, skipped: Collection[int] = ()) -> list[Transcript]:
        """Returns sequences in which each turn of the assistant is a reply once, unless it is `skipped`."""
        found: list[Transcript] = []
        for at, message in enumerate(self.conversation.messages):
            if at and message.role == "assistant" and at not in skipped:
                for turn in self._turns(at):
                    if found and turn.ids[: len(found[-1].ids)] == found[-1].ids:
                        turn = turn._replace(replies=found.pop().replies + turn.replies)
                    found.append(turn)
        return found

    def _turns(self, at: int) -> list[Transcript]:
        """Returns one turn, or one for each call where the template takes only single calls."""
        messages = self.conversation.messages
        before, message = messages[:at], dataclasses.replace(messages[at], name=None)  # no prompt has a name
        turn, stops = self._turn(before, message)
        if len(message.calls) < 2 or stops < len(message.calls):
            return [turn]
        results = itertools.takewhile(lambda each: each.role == "tool", messages[at + 1 :])
        split = with_single_calls([message, *results])
        return [
            self._turn(before + split[:nth], each)[0]
            for nth, each in enumerate(split)
            if each.role == "assistant"
        ]

    def _turn(self, before: list[Message], message: Message) -> tuple[Transcript, int]:
        """Also counts the stop tokens that the format wrote for the message."""
        prompt, reply = self._prompt_and_reply(before, message)
        stops = [at for at, token in enumerate(reply) if token in self.stop_ids]
        reply = reply[: stops[0] + 1] if stops else reply + self._ending([*before, message])
        places = range(len(prompt), len(prompt) + len(reply))
        return Transcript(prompt + reply, [places], [*before, message]), len(stops)

    def _prompt_and_reply(self, before: list[Message], message: Message) -> tuple[list[int], list[int]]:
        given = self.conversation.thinking
        modes = [given] if given is not None else [True] if message.reasoning.strip() else [None, False]
        attempts = []
        for thinking in modes:
            prompt = self._encode(before, thinking, add_generation_prompt=True)
            whole = self._encode([*before, message], thinking)
            if (reply := self._after(prompt, whole)) is not None:
                return prompt, reply
            attempts.append((whole, _shared_length(prompt, whole)))
        # The prompt opens something, such as reasoning, that the template leaves out of a finished turn.
        (whole, shared), history = attempts[0], self._encode(before, modes[0])
        if whole[: len(history)] != history or shared < len(history):
            raise PromptError(
                f"the chat template rewrites the prompt of messages[{len(before)}] once it is answered, so "
                "the assistant's tokens cannot be told apart; give input_ids and labels"
            )
        return whole[:shared], whole[shared:]

    def _after(self, prompt: list[int], whole: list[int]) -> list[int] | None:
        """Returns what `whole` adds to `prompt`. A token that spans the boundary is cut in two."""
        vocabulary, shared = self.tokenizer.vocabulary, _shared_length(prompt, whole)
        if shared == len(prompt):
            return whole[shared:]
        markers = vocabulary.marker_names
        text = list(itertools.takewhile(lambda token: token not in markers, whole[shared:]))
        seen, written = (
            b"".join(vocabulary.token_bytes(n, False) for n in x) for x in (prompt[shared:], text)
        )
        if not markers.keys().isdisjoint(prompt[shared:]) or not written.startswith(seen):
            return None
        rest = vocabulary.encode([written.removeprefix(seen).decode(errors="replace")], continues=True)
        return rest + whole[shared + len(text) :]

    def _ending(self, messages: list[Message]) -> list[int]:
        """Returns the stop token of a format, such as GLM's, in which the next role's marker ends a turn."""
        following = Message("user", (".",))
        if calls := messages[-1].calls:
            following = Message("tool", (".",), tool=calls[0].name, call_id=calls[0].id)
        own, continued = (
            [token for token in self._encode(each, self.conversation.thinking) if token in self.stop_ids]
            for each in (messages, [*messages, following])
        )
        return continued[len(own) :][:1] or end_of_text(self.tokenizer)

    def _encode(
        self, messages: list[Message], thinking: bool | str | None, add_generation_prompt: bool = False
    ) -> list[int]:
        conversation = self.conversation._replace(
            messages=messages, thinking=thinking, add_generation_prompt=add_generation_prompt
        )
        return chat_format(self.tokenizer).encode(conversation)


def end_of_text(tokenizer: Tokenizer) -> list[int]:
    """Returns the EOS token, or nothing if the tokenizer has none."""
    name = tokenizer.vocabulary.named_tokens.get("eos_token")
    return [tokenizer.vocabulary.markers[name]] if name in tokenizer.vocabulary.markers else []


def _shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
