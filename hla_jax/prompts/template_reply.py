"""Parses reasoning, the answer and tool calls from a reply to a templated prompt."""

import functools
import re
import string
from collections.abc import Sequence

from hla_jax.prompts.calls.call_format import CallFormat
from hla_jax.prompts.calls.choice import ToolChoice
from hla_jax.prompts.calls.json_formats import (
    HermesFormat,
    KimiLinearFormat,
    LlamaFormat,
    MistralArgsFormat,
    MistralFormat,
)
from hla_jax.prompts.calls.tagged_formats import GlmFormat, QwenFormat
from hla_jax.prompts.chat_reply import ChatReply
from hla_jax.prompts.replies import Kind
from hla_jax.prompts.scanner import END, SPACE, MalformedError, Parser, markers_as_text
from hla_jax.prompts.vocabulary import Vocabulary

THINK, END_THINK = "<think>", "</think>"
# The more particular first, since a template may have several signatures and a call several starts.
_FORMATS: tuple[CallFormat, ...] = (
    QwenFormat(),
    GlmFormat(),
    HermesFormat(),
    KimiLinearFormat(),
    MistralArgsFormat(),
    MistralFormat(),
    LlamaFormat(),
)
CALL_MARKERS = tuple(dict.fromkeys(name for each in _FORMATS for name in (each.opener, *each.section)))
_MAX_TRIALS = 64


def call_format_of(source: str, vocabulary: Vocabulary) -> CallFormat:
    """Returns the format in which a template writes calls."""
    fitting = (each for each in _FORMATS if each.signature in source and each.opener in source)
    return next((each for each in fitting if each.opener in vocabulary.markers), _FORMATS[-1])


def last_marker(vocabulary: Vocabulary, prompt: Sequence[int]) -> str | None:
    return next(filter(None, map(vocabulary.marker_names.get, reversed(prompt))), None)


class TemplateReply(ChatReply):
    """Reads calls in every format whose opener the vocabulary has, whichever the template writes.

    White space around reasoning and calls belongs to the format, and is dropped.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stop: Sequence[str],
        choice: ToolChoice,
        call_format: CallFormat,
        is_reasoning: bool,
    ) -> None:
        super().__init__(vocabulary, stop, choice)
        self._format, self._formats = call_format, _FORMATS if choice.may_call else ()
        self._kind: Kind = "reasoning" if is_reasoning else "text"
        self._after_marker, self._held_space = is_reasoning, ""
        self._call_markers = self._any_of(CALL_MARKERS if choice.may_call else ())

    def _parse(self) -> Parser[None]:
        scanner, controls = self._scanner, f"{self._any_of([THINK, END_THINK])}|{self._call_markers}|{END}"
        if self._vocabulary.adds_space:
            yield from scanner.accept(" ")
        while True:
            while (yield from self._starts_bare_call()) and (yield from self._read_call("", [self._format])):
                pass
            if (found := (yield from scanner.until(controls, self._content))[0]) == END:
                return self._write(self._kind, self._held_space)
            name, is_answer = markers_as_text(found), self._kind == "text"
            if (name == THINK and not self.deltas) or (name == END_THINK and not is_answer):
                self._switch("reasoning" if name == THINK else "text")
            elif name in (THINK, END_THINK):
                self._content(found)
            elif not is_answer:
                yield from self._read_rest_of_reasoning(found)
            elif formats := [each for each in self._formats if each.opener == name]:
                yield from self._read_call(found, formats)
            else:  # a section of calls begins or ends
                self._switch("text")

    def _any_of(self, names: Sequence[str]) -> str:
        known = (name for name in names if name in self._vocabulary.markers)
        return "|".join(map(self._scanner.tag, known)) or "(?!)"

    def _switch(self, kind: Kind) -> None:
        self._kind, self._after_marker, self._held_space = kind, True, ""

    def _content(self, text: str) -> None:
        text = text.lstrip("\r\n") if self._after_marker else self._held_space + text
        certain = text.rstrip(string.whitespace) if self._kind == "reasoning" or self._formats else text
        self._after_marker, self._held_space = self._after_marker and not text, text[len(certain) :]
        self._show(self._kind, certain)

    def _starts_bare_call(self) -> Parser[bool]:
        if not (self._formats and self._format.is_bare and self._kind == "text"):
            return False
        has_text = any(delta.kind == "text" for delta in self.deltas)
        return not has_text and bool((yield from self._scanner.peek(rf"{SPACE};?{SPACE}\{{")))

    def _read_call(self, opening: str, formats: Sequence[CallFormat]) -> Parser[bool]:
        text = yield from self._attempt(functools.partial(self._read_any_of, formats), opening)
        if text:
            self._content(text)
        else:
            self._switch("text")
        return not text and self._scanner.unread != END

    def _read_any_of(self, formats: Sequence[CallFormat]) -> Parser[None]:
        for each in formats:
            if (yield from self._scanner.peek(each.start)):
                return (yield from each.read(self._scanner, self._calls))
        raise MalformedError

    def _read_rest_of_reasoning(self, opening: str) -> Parser[None]:
        """Calls inside the reasoning are drafts, unless the reply ends with them."""
        held, scanner = [opening], self._scanner
        closing = (yield from scanner.until(f"{self._any_of([END_THINK])}|{END}", held.append))[0]
        text, ends_here = "".join(held), closing == END or (yield from scanner.peek(SPACE + END))
        starts = [found.start() for found in re.finditer(self._call_markers, text)][-_MAX_TRIALS:]
        calls = (start for start in starts if self._is_only_calls(text[start:]))
        if ends_here and not self._is_cut and (start := next(calls, None)) is not None:
            self._content(text[:start])
            self._switch("text")
            scanner.unread = text[start:] + END
        else:
            self._content(text)
            scanner.put_back(closing)

    def _is_only_calls(self, text: str) -> bool:
        trial = TemplateReply(self._vocabulary, (), self._choice, self._format, is_reasoning=False)
        trial.feed("." + text)  # an answer that has begun, in which <think> opens nothing
        trial.finish()
        return bool(trial.tool_calls) and trial.joined("text").strip() == "."
