"""Reads reasoning, the answer and tool calls out of a reply to a templated prompt, by token id."""

from collections.abc import Sequence
from typing import Any, Literal

from hla_jax.prompts.replies import Reply
from hla_jax.prompts.tool_calls import read_call
from hla_jax.prompts.vocabulary import Vocabulary

_THINK, _END_THINK = "<think>", "</think>"
_CALLS, _END_CALLS = ("<tool_call>", "<|tool_call_begin|>"), ("</tool_call>", "<|tool_call_end|>")
_AROUND_CALLS = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")


def starts_in_reasoning(vocabulary: Vocabulary, prompt: Sequence[int]) -> bool:
    markers = set(vocabulary.markers.values())
    return next((token for token in reversed(prompt) if token in markers), -1) == vocabulary.markers.get(
        _THINK
    )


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
        self._call: list[bytes] | None = None
        self._after_marker, self._is_first, self._held_space = reasoning, True, b""

    def add(self, token: int) -> None:
        marker = self._markers.get(token)
        if self._call is not None:
            self._call.append(self._vocabulary.token_bytes(token, skip_special=False))
            if marker in _END_CALLS:
                self._end_call(self._call)
        elif marker in _CALLS and self._kind == "text":
            self._call = [marker.encode()]
        elif marker in (_THINK, _END_THINK, *_AROUND_CALLS):
            self._kind = "reasoning" if marker == _THINK else "text"
            self._after_marker, self._held_space = True, b""
        else:
            data = self._vocabulary.token_bytes(token, skip_special=True)
            self._content(data.removeprefix(b" ") if self._is_first and self._vocabulary.adds_space else data)
        self._is_first = False

    def finish(self) -> None:
        self._write(self._kind, self._held_space if self._call is None else b"")
        super().finish()

    def _content(self, data: bytes) -> None:
        data = data.lstrip() if self._after_marker else self._held_space + data
        certain = data.rstrip() if self._kind == "reasoning" or self._tools else data
        self._after_marker, self._held_space = self._after_marker and not data, data[len(certain) :]
        self._write(self._kind, certain)

    def _end_call(self, tokens: list[bytes]) -> None:
        self._call = None
        if call := read_call(b"".join(tokens[1:-1]).decode(errors="replace"), self._tools):
            self.tool_calls.append(call)
            self._after_marker, self._held_space = True, b""
        else:
            self._content(b"".join(tokens))
