"""Parses reasoning, the answer and tool calls from a reply to a templated prompt, by token id."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from hla_jax.prompts.replies import Reply
from hla_jax.prompts.tool_calls import as_text, read_call
from hla_jax.prompts.vocabulary import Vocabulary

_THINK, _END_THINK = "<think>", "</think>"
_CALLS, _END_CALLS = ("<tool_call>", "<|tool_call_begin|>"), ("</tool_call>", "<|tool_call_end|>")
_AROUND_CALLS = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")


def starts_in_reasoning(vocabulary: Vocabulary, prompt: Sequence[int]) -> bool:
    markers = set(vocabulary.markers.values())
    last_marker = next((token for token in reversed(prompt) if token in markers), -1)
    return last_marker == vocabulary.markers.get(_THINK)


class TemplateReply(Reply):
    """White space around reasoning and calls belongs to the format, and is dropped."""

    _vocabulary: Vocabulary

    def __init__(
        self, vocabulary: Vocabulary, stop: Sequence[str], reasoning: bool, tools: Sequence[Any]
    ) -> None:
        super().__init__(vocabulary, stop)
        names = _THINK, _END_THINK, *((*_CALLS, *_END_CALLS, *_AROUND_CALLS) if tools else ())
        self._markers = {vocabulary.markers[name]: name for name in names if name in vocabulary.markers}
        self._tools = tools
        self._kind: Literal["reasoning", "text"] = "reasoning" if reasoning else "text"
        self._call: list[int] | None = None
        self._after_marker, self._is_first, self._held_space = reasoning, True, b""

    def add(self, token: int) -> None:
        marker, answering = self._markers.get(token), self._kind == "text"
        if self._call is not None:
            self._call.append(token)
            if marker in _END_CALLS:
                self._end_call(self._call)
        elif marker in _CALLS and answering:
            self._call = [token]
        elif (marker == _THINK and not self.deltas) or (marker == _END_THINK and not answering):
            self._kind = "reasoning" if marker == _THINK else "text"
            self._after_marker, self._held_space = True, b""
        elif marker in _AROUND_CALLS and answering:
            self._after_marker, self._held_space = True, b""
        else:
            data = self._vocabulary.token_bytes(token, skip_special=True)
            self._content(data.removeprefix(b" ") if self._is_first and self._vocabulary.adds_space else data)
        self._is_first = False

    def finish(self, cut: bool = False) -> None:
        if self._call is not None and not cut:  # an unclosed call in a finished reply is plain text
            self._content(self._bytes(self._call))
            self._call = None
        self._write(self._kind, self._held_space if self._call is None else b"")
        super().finish()

    def _content(self, data: bytes) -> None:
        data = data.lstrip(b"\r\n") if self._after_marker else self._held_space + data
        certain = data.rstrip() if self._kind == "reasoning" or self._tools else data
        self._after_marker, self._held_space = self._after_marker and not data, data[len(certain) :]
        self._write(self._kind, certain)

    def _bytes(self, tokens: Iterable[int]) -> bytes:
        return b"".join(self._vocabulary.token_bytes(token, skip_special=False) for token in tokens)

    def _end_call(self, tokens: list[int]) -> None:
        self._call, body = None, ""
        markers = set(self._vocabulary.markers.values())
        for are_markers, run in itertools.groupby(tokens[1:-1], markers.__contains__):
            text = self._bytes(run).decode(errors="replace")
            body += text if are_markers else as_text(self._vocabulary.with_markers(text))
        if call := read_call(body, self._tools):
            self.tool_calls.append(call)
            self._after_marker, self._held_space = True, b""
        else:
            self._content(self._bytes(tokens))
