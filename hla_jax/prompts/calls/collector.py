"""Assembles tool calls in OpenAI's form, and streams their arguments, as a parser finds them."""

import json
import uuid
from collections.abc import Callable

from hla_jax.prompts.calls.choice import ToolChoice
from hla_jax.prompts.calls.schemas import ArgumentSchemas
from hla_jax.prompts.replies import CallDelta, Reply
from hla_jax.prompts.scanner import markers_as_text


def openai_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


class CallCollector:
    """Takes a call either as JSON text, through `write`, or as arguments, through `begin_argument`."""

    def __init__(self, reply: Reply, choice: ToolChoice) -> None:
        self.choice, self.has_too_many, self.is_open = choice, False, False
        self.schemas = ArgumentSchemas(None)  # of the open call
        self.keys: list[str] = []
        self._reply, self._begun = reply, 0
        self._name = self._id = ""
        self._pieces: list[str] = []
        self._unquoted: list[str] | None = None  # an argument's text, while its type is undecided
        self._kind: str | None = None

    def begin(self, name: str, new_id: Callable[[], str] = openai_id) -> None:
        tool, ids = self.choice.tools.get(name), self._reply.call_ids
        self.has_too_many |= not self.choice.parallel and bool(self._reply.tool_calls)
        if self._begun == len(ids):
            ids.append(new_id())
        self._name, self._id, self._pieces, self._begun = name, ids[self._begun], [], self._begun + 1
        self.schemas, self.keys, self.is_open = ArgumentSchemas(tool and tool.parameters), [], True
        self.write("")

    def write(self, text: str) -> None:
        self._pieces.append(text := markers_as_text(text))
        if not self.has_too_many:
            self._reply.deltas.append(CallDelta("tool_call", text, self._begun - 1, self._id, self._name))

    def begin_argument(self, key: str, kind: str | None = None) -> None:
        """Starts an argument that is written without quotes. Its `kind` is given if the format names it."""
        streams = self.schemas.is_plain_string(key, kind)
        self.write(("{", ", ")[bool(self.keys)] + _json(markers_as_text(key)) + ": " + '"' * streams)
        self.keys.append(key)
        self._unquoted, self._kind = None if streams else [], kind

    def write_value(self, text: str) -> None:
        if self._unquoted is None:
            self.write(_json(markers_as_text(text))[1:-1])
        else:
            self._unquoted.append(markers_as_text(text))

    def end_argument(self) -> None:
        if self._unquoted is None:
            self.write('"')
        else:
            self.write(self.schemas.as_json(self.keys[-1], "".join(self._unquoted), self._kind))

    def end(self) -> None:
        if self.keys or not any(self._pieces):
            self.write("}" if self.keys else "{}")
        self.is_open = False
        if not self.has_too_many:
            function = {"name": self._name, "arguments": "".join(self._pieces)}
            self._reply.tool_calls.append({"id": self._id, "type": "function", "function": function})

    def abandon(self) -> None:
        self.is_open = False


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
