"""Kimi K3's chat format. Each piece is tokenised separately, and a caller's text never becomes a marker."""

import contextlib
import json
import logging
from collections.abc import Iterator
from typing import Any

from hla_jax.errors import PromptError, brief
from hla_jax.prompts.messages import Call, Conversation, Message
from hla_jax.prompts.pictures import Outline
from hla_jax.prompts.vocabulary import Marker, Vocabulary

OPEN, CLOSE, SEP, END = MARKERS = ("<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>")
MEDIA_MARKERS = tuple(Marker(f"<|media_{name}|>") for name in ("begin", "content", "end", "pad"))
_BEGIN_MEDIA, _MEDIA_CONTENT, _END_MEDIA, IMAGE = MEDIA_MARKERS
_log = logging.getLogger("hla_jax")

# Constants of the protocol, which must match byte for byte.
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_LATE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n```json\n{}\n```"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response "
    "channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICE = "The system is invoked with `tool_choice={}`.\nYou MUST {} in the next message."
_TOOL_RULES = {"required": "call tools", "none": "NOT call any tools"}
_FORMAT = (
    "The system is invoked with `response_format={}`.\nYour response must be raw JSON data without "
    "markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"
_TYPES = ((str, "string"), (bool, "boolean"), (int | float, "number"), (type(None), "null"), (dict, "object"))


def image_pieces(picture: Outline) -> list[str]:
    """Returns a picture's text and markers. A clip is written as a video that starts at time 0."""
    kind, start = ("image", "") if picture.frames == 1 else ("video", "00:00:00.000")
    return [_BEGIN_MEDIA, "{} {}x{}".format(kind, *picture.size), _MEDIA_CONTENT, start, IMAGE, _END_MEDIA]


def encode_conversation(vocabulary: Vocabulary, conversation: Conversation, effort: str | None) -> list[int]:
    """Returns the prompt for the assistant's next turn. Without an `effort`, the model does not think."""
    writer = _Writer(vocabulary)
    if conversation.tools:
        writer.notice("tool-declare", _TOOLS.format(_sorted_json(conversation.tools)))
    if effort:
        writer.notice("thinking-effort", _EFFORT.format(effort))
    results = 0
    for message in conversation.messages:
        results = 0 if message.role == "assistant" else results + (message.role == "tool")
        if message.tools:
            writer.notice("tool-declare", _LATE_TOOLS.format(_sorted_json(message.tools)))
            if any(message.parts):
                _log.warning("Kimi's chat format leaves out the content of a system message with tools.")
        else:
            writer.turn(message, results, thinking=bool(effort))
    if rule := _TOOL_RULES.get(mode := conversation.choice.mode):
        writer.notice("tool-choice", _TOOL_CHOICE.format(mode, rule))
    kind, output = conversation.response_format
    if kind != "text":
        schema = _SCHEMA.format(_sorted_json(output.json_schema)) if kind == "json_schema" else ""
        writer.notice("response-format", _FORMAT.format(kind) + schema)
    if conversation.add_generation_prompt:
        writer.open("message", role="assistant")
        writer.open("think" if effort else "response")
    return writer.ids


class _Writer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.ids: list[int] = []
        self._vocabulary = vocabulary

    def text(self, *parts: str | Outline) -> None:
        for part in parts:
            self.ids += self._vocabulary.encode([part] if isinstance(part, str) else image_pieces(part))

    def marker(self, name: str) -> None:
        self.ids.append(self._vocabulary.markers[name])

    def open(self, tag: str, **attributes: object) -> None:
        self.marker(OPEN)
        self.text(tag)
        for key, value in attributes.items():
            if value is not None:
                self.text(f" {key}", '="', escaped(str(value)), '"')
        self.marker(SEP)

    @contextlib.contextmanager
    def element(self, tag: str, **attributes: object) -> Iterator[None]:
        self.open(tag, **attributes)
        yield
        self.marker(CLOSE)
        self.text(tag)
        self.marker(SEP)
        if tag == "message":
            self.marker(END)

    def leaf(self, tag: str, *parts: str | Outline, **attributes: object) -> None:
        with self.element(tag, **attributes):
            self.text(*parts)

    def notice(self, kind: str, text: str) -> None:
        self.leaf("message", text, role="system", type=kind)

    def turn(self, message: Message, result_number: int, thinking: bool) -> None:
        if message.role == "tool":
            self.leaf("message", *message.parts, role="tool", tool=message.tool, index=result_number)
        elif message.role != "assistant":
            self.leaf("message", *message.parts, role=message.role, name=message.name)
        else:
            with self.element("message", role="assistant", name=message.name):
                if thinking:
                    self.leaf("think", message.reasoning if message.reasoning.strip() else "")
                self.leaf("response", *message.parts)
                if message.calls:
                    with self.element("tools"):
                        for number, call in enumerate(message.calls, 1):
                            self.call(call, number)

    def call(self, call: Call, number: int) -> None:
        with self.element("call", tool=call.name, index=number):
            if isinstance(call.arguments, str):
                self.leaf("json", call.arguments, type="object")
                return
            for key, value in call.arguments.items():
                kind = next((name for types, name in _TYPES if isinstance(value, types)), "array")
                self.leaf("argument", value if kind == "string" else _json(value), key=key, type=kind)


def escaped(attribute: str) -> str:
    return attribute.replace("&", "&amp;").replace('"', "&quot;")


def unescaped(attribute: str) -> str:
    return attribute.replace("&quot;", '"').replace("&amp;", "&")


def _json(value: Any, **style: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, **style)
    except (TypeError, ValueError, RecursionError) as cause:
        raise PromptError(f"{brief(value)} cannot be written as JSON: {cause}") from None


def _sorted_json(value: Any) -> str:
    return _json(value, sort_keys=True, separators=(",", ":"))
