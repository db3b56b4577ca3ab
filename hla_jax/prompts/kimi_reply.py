"""Parses reasoning, the answer and tool calls from a reply in Kimi K3's format.

It works on token ids, so text that spells a marker stays text. It accepts any token sequence.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hla_jax.prompts.kimi_chat import CLOSE, OPEN, SEP
from hla_jax.prompts.replies import Reply
from hla_jax.prompts.tool_calls import json_or_text, tool_call
from hla_jax.prompts.vocabulary import Vocabulary

_LONGEST_TAG = 1024  # bytes; anything longer was not a tag
_ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')


@dataclass
class _Element:
    tag: str
    attributes: dict[str, str] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    children: list["_Element"] = field(default_factory=list)

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


class KimiReply(Reply):
    """Stop strings apply to the answer, and not to the reasoning or the calls."""

    _vocabulary: Vocabulary

    def __init__(self, vocabulary: Vocabulary, stop: Sequence[str], thinking: bool) -> None:
        super().__init__(vocabulary, stop)
        self._markers = {vocabulary.markers[name]: name for name in (OPEN, CLOSE, SEP)}
        self._stack = [_Element("think" if thinking else "response")]
        self._tag_marker: str | None = None
        self._tag = b""

    def add(self, token: int) -> None:
        marker = self._markers.get(token)
        if marker is None:
            data = self._vocabulary.token_bytes(token, skip_special=True)
            if self._tag_marker is None:
                self._content(data)
                return
            self._tag += data
            if len(self._tag) > _LONGEST_TAG:
                self._abandon_tag()
        elif marker != SEP:
            self._abandon_tag()
            self._tag_marker = marker
        elif self._tag_marker:
            act = self._open if self._tag_marker == OPEN else self._close
            tag, _, attributes = self._tag.decode(errors="replace").strip().partition(" ")
            self._tag_marker, self._tag = None, b""
            act(_Element(tag, {key: _unescaped(value) for key, value in _ATTRIBUTE.findall(attributes)}))

    def _abandon_tag(self) -> None:
        self._content(self._tag)
        self._tag_marker, self._tag = None, b""

    def _content(self, data: bytes) -> None:
        tags = [element.tag for element in self._stack]
        if "call" in tags or "tools" in tags:
            self._stack[-1].body += data
        else:
            self._write("reasoning" if "think" in tags else "text", data)

    def _open(self, element: _Element) -> None:
        if element.tag in ("think", "response", "tools"):  # these never nest
            self._stack.clear()
        elif self._stack:
            self._stack[-1].children.append(element)
        self._stack.append(element)

    def _close(self, closer: _Element) -> None:
        while any(element.tag == closer.tag for element in self._stack):
            element = self._stack.pop()
            if element.tag == closer.tag == "call" and element.attributes.get("tool"):
                self.tool_calls.append(tool_call(element.attributes["tool"], _arguments(element)))


def _unescaped(value: str) -> str:
    return value.replace("&quot;", '"').replace("&amp;", "&")


def _arguments(call: _Element) -> str:
    if verbatim := [child.text for child in call.children if child.tag == "json"]:
        return verbatim[0]
    named = {child.attributes["key"]: _value(child) for child in call.children if "key" in child.attributes}
    return json.dumps(named, ensure_ascii=False)


def _value(argument: _Element) -> Any:
    is_string = argument.attributes.get("type", "string") == "string"
    return argument.text if is_string else json_or_text(argument.text)
