"""Parses reasoning, the answer and tool calls from a reply in Kimi K3's format."""

import functools
import re
from collections.abc import Sequence

from hla_jax.prompts.calls.choice import ToolChoice
from hla_jax.prompts.chat_reply import ChatReply
from hla_jax.prompts.kimi_chat import CLOSE, OPEN, SEP, unescaped
from hla_jax.prompts.replies import Kind
from hla_jax.prompts.scanner import (
    END,
    PLAIN,
    SPACE,
    MalformedError,
    Match,
    Parser,
    as_marker,
    markers_as_text,
)
from hla_jax.prompts.vocabulary import Vocabulary

_OPEN, _CLOSE, _SEP = (re.escape(as_marker(name)) for name in (OPEN, CLOSE, SEP))
_NAMES = "think", "response", "message", "tools"
_NAME_STARTS = (name[:n] for name in _NAMES for n in range(1, len(name) + 1))
_CUT_TAG = f"(?:{_OPEN}|{_CLOSE})(?:{'|'.join(_NAME_STARTS)})"  # as when max_new_tokens ends a reply in one
_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')


def _tag(opened: str = r"\w*", closed: str = r"\w*") -> str:
    """Returns the pattern for a tag that opens or closes an element with such a name."""
    names = f"(?:{_OPEN}{SPACE}(?P<opened>{opened})|{_CLOSE}{SPACE}(?P<closed>{closed}))"
    return f"{names}(?P<attributes>(?: {PLAIN}{{0,1024}})?){_SEP}"


def _attributes(tag: Match) -> dict[str, str]:
    return {key: unescaped(value) for key, value in _ATTRIBUTE.findall(tag["attributes"])}


class KimiReply(ChatReply):
    """A call stays text, with its markers spelt out, if it is malformed or the request permits none."""

    def __init__(
        self, vocabulary: Vocabulary, stop: Sequence[str], choice: ToolChoice, is_reasoning: bool
    ) -> None:
        super().__init__(vocabulary, stop, choice)
        self._kind: Kind = "reasoning" if is_reasoning else "text"
        self._in_tools = False

    def _parse(self) -> Parser[None]:
        tag_or_end = f"{_tag()}|(?:{_CUT_TAG})?{END}"
        while not (tag := (yield from self._scanner.until(tag_or_end, self._content)))[0].endswith(END):
            opened, closed = tag["opened"], tag["closed"]
            if opened in ("think", "response", "tools", "call") or closed == "think":
                self._kind = "reasoning" if opened == "think" else "text"
                self._in_tools = opened in ("tools", "call")
            if opened == "call" and self._choice.may_call:
                text = yield from self._attempt(functools.partial(self._read_call, tag), tag[0])
                self._write("text", markers_as_text(text))
            elif self._in_tools and not self._choice.may_call and closed != "message":
                self._write("text", markers_as_text(tag[0]))
            self._in_tools &= closed != "tools"

    def _content(self, text: str) -> None:
        if self._in_tools and self._choice.may_call and text.isspace():
            return
        # Stray markers of the format are left out, whether or not the tokenizer flags them as special.
        self._show(self._kind, re.sub(f"{_OPEN}|{_CLOSE}|{_SEP}", "", text))

    def _read_call(self, opening: Match) -> Parser[None]:
        """Inside a value, only a tag that can follow it counts. Any other marker is part of the value."""
        scanner, calls, following = self._scanner, self._calls, _tag("argument|json", "call")
        if not (name := _attributes(opening).get("tool")):
            raise MalformedError
        calls.begin(name)
        tag = yield from scanner.expect(SPACE + following)
        while element := tag["opened"]:
            attributes = _attributes(tag)
            is_argument = element == "argument" and "key" in attributes
            if not is_argument and (element != "json" or calls.keys):
                raise MalformedError
            if is_argument:
                calls.begin_argument(attributes["key"], attributes.get("type", "string"))
            end = f"(?:{_CLOSE}{element}{_SEP}{SPACE})?{following if is_argument else _tag('(?!)', 'call')}"
            tag = yield from scanner.until(end, calls.write_value if is_argument else calls.write)
            if is_argument:
                calls.end_argument()
        calls.end()
