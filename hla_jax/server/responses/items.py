"""The kinds of output item, and the events that stream each."""

import abc
import secrets
from collections.abc import Iterator
from typing import Any, ClassVar

from hla_jax.prompts.replies import CallDelta, Delta

Event = tuple[str, dict[str, Any]]  # its type after "response.", and its fields


class OutputItem(abc.ABC):
    """A run of deltas of one kind, or the deltas of one call."""

    prefix: ClassVar[str]

    def __init__(self, first: Delta | CallDelta, index: int) -> None:
        self.id, self.status = f"{self.prefix}_{secrets.token_hex(12)}", "in_progress"
        self.first, self._index = first, index
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def takes(self, delta: Delta | CallDelta) -> bool:
        return (delta.kind, getattr(delta, "id", None)) == (self.first.kind, getattr(self.first, "id", None))

    def open(self) -> Iterator[Event]:
        yield "output_item.added", {"output_index": self._index, "item": self.as_dict()}

    def add(self, text: str) -> Event:
        self._pieces.append(text)
        return self._delta(text)

    def close(self, status: str) -> Iterator[Event]:
        self.status = status
        yield from self._done()
        yield "output_item.done", {"output_index": self._index, "item": self.as_dict()}

    def _event(self, kind: str, **fields: Any) -> Event:
        return kind, {"item_id": self.id, "output_index": self._index, **fields}

    @abc.abstractmethod
    def as_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def _delta(self, text: str) -> Event: ...

    @abc.abstractmethod
    def _done(self) -> Iterator[Event]: ...


class _TextItem(OutputItem):
    """An item whose content is one part of text."""

    fields: ClassVar[dict[str, Any]]
    part: ClassVar[dict[str, Any]]
    event_fields: ClassVar[dict[str, Any]] = {}

    def as_dict(self) -> dict[str, Any]:
        content = [self._part()] if self._pieces else []
        return {"id": self.id, **self.fields, "status": self.status, "content": content}

    def open(self) -> Iterator[Event]:
        yield from super().open()
        yield self._event("content_part.added", content_index=0, part=self._part())

    def _delta(self, text: str) -> Event:
        return self._event(f"{self.part['type']}.delta", content_index=0, delta=text, **self.event_fields)

    def _done(self) -> Iterator[Event]:
        yield self._event(f"{self.part['type']}.done", content_index=0, text=self.text, **self.event_fields)
        yield self._event("content_part.done", content_index=0, part=self._part())

    def _part(self) -> dict[str, Any]:
        return self.part | {"text": self.text}


class Reasoning(_TextItem):
    prefix = "rs"
    fields: ClassVar = {"type": "reasoning", "summary": []}
    part: ClassVar = {"type": "reasoning_text"}


class Message(_TextItem):
    prefix = "msg"
    fields: ClassVar = {"type": "message", "role": "assistant"}
    part: ClassVar = {"type": "output_text", "annotations": [], "logprobs": []}
    event_fields: ClassVar = {"logprobs": []}


class FunctionCall(OutputItem):
    prefix = "fc"
    first: CallDelta

    def as_dict(self) -> dict[str, Any]:
        call = {"call_id": self.first.id, "name": self.first.name, "arguments": self.text}
        return {"id": self.id, "type": "function_call", "status": self.status, **call}

    def _delta(self, text: str) -> Event:
        return self._event("function_call_arguments.delta", delta=text)

    def _done(self) -> Iterator[Event]:
        yield self._event("function_call_arguments.done", name=self.first.name, arguments=self.text)


KINDS: dict[str, type[OutputItem]] = {"reasoning": Reasoning, "text": Message, "tool_call": FunctionCall}
