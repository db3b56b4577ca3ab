"""Keeps a model's reasoning apart from its answer, also where its template cannot turn thinking off."""

import functools
from collections.abc import Sequence

from hla_jax.prompts.calls.choice import ToolChoice
from hla_jax.prompts.replies import Kind, NewReply, Reply
from hla_jax.prompts.template_reply import END_THINK, THINK, TemplateReply, call_format_of
from hla_jax.prompts.thinking import read_thinking
from hla_jax.prompts.tokenizer import Thinking, Tokenizer

REASONING_TOKENS = 8192
"""The room that a reply gets by default if it begins with reasoning."""
_TAIL_TOKENS = 12  # enough for the tag spelt in bytes, and white space after it


def thinking_setting(thinking: Thinking) -> bool | str:
    """Checks an evaluation's `thinking`, and returns True, an effort, or False for every way to say off."""
    asked, _ = read_thinking(thinking, {})
    return False if asked is None or asked == "none" else asked


def opens_reasoning(tokenizer: Tokenizer, ids: Sequence[int]) -> bool:
    """Whether a prompt ends with <think>, as a marker or as text, so that the reply begins with reasoning."""
    return tokenizer.decode(ids[-_TAIL_TOKENS:]).rstrip().endswith(THINK)


def without_reasoning(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """Closes the reasoning that a prompt opens, as such templates do in a turn that has none."""
    closing = tokenizer.vocabulary.with_markers(END_THINK) if opens_reasoning(tokenizer, ids) else []
    return [*ids, *tokenizer.vocabulary.encode(closing, continues=True)]


def answer_parser(tokenizer: Tokenizer, ids: Sequence[int]) -> NewReply:
    """Returns a parser of the prompt's continuation, whose text and stop strings leave out the reasoning."""
    vocabulary = tokenizer.vocabulary
    if not opens_reasoning(tokenizer, ids):
        return functools.partial(Reply, vocabulary)
    if END_THINK not in vocabulary.markers:
        return functools.partial(_SpeltReasoningReply, vocabulary)
    no_calls, call_format = ToolChoice.read((), None, True), call_format_of("", vocabulary)
    return lambda stop: TemplateReply(vocabulary, stop, no_calls, call_format, is_reasoning=True)


def split_reasoning(text: str) -> tuple[str, str]:
    """Returns the reasoning and the answer of a reply that may open <think> by itself, as plain text."""
    if not text.lstrip().startswith(THINK):
        return "", text
    reasoning, _, answer = text.lstrip().removeprefix(THINK).partition(END_THINK)
    return reasoning, answer.lstrip()


class _SpeltReasoningReply(Reply):
    """A reply that begins with reasoning, in a vocabulary that has no token for the closing tag."""

    _reasoning: str | None = ""  # None once it has ended

    def _write(self, kind: Kind, text: str, final: bool = False, hidden: bool = False) -> None:
        if self._reasoning is not None:
            self._reasoning, closing, text = (self._reasoning + text * (not hidden)).partition(END_THINK)
            if not (closing or final):
                return
            super()._write("reasoning", self._reasoning)
            self._reasoning = None
        has_begun = bool(self.deltas) and self.deltas[-1].kind == "text"
        super()._write(kind, text if has_begun else text.lstrip("\r\n"), final, hidden)
