"""Formats a job's result as a response, whole or as its sequence of events."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any

from hla_jax.llm import LLM
from hla_jax.prompts.replies import CallDelta, Delta
from hla_jax.server.errors import ApiError
from hla_jax.server.jobs import Job, Update
from hla_jax.server.replies import Writer, as_event, usage_of
from hla_jax.server.responses.body import ResponsesBody
from hla_jax.server.responses.items import KINDS, Event, FunctionCall, OutputItem

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "text"}


class ResponsesWriter(Writer):
    def __init__(self, body: ResponsesBody, job: Job, llm: LLM, model_name: str) -> None:
        self._job, self._numbers, self._has_begun = job, itertools.count(), False
        self._items: list[OutputItem] = []
        options = job.spec.options(llm)
        self._head = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            **body.model_dump(include={*_ECHOED, "tool_choice", "tools"}, by_alias=True),
            "temperature": options["temperature"],
            "top_p": options.get("top_p") or 1.0,
            "store": False,
            "truncation": "disabled",
        }

    def whole(self) -> dict[str, Any]:
        *_, (_, last) = itertools.chain(self._add(self._job.generations[0].reply.deltas), self._end())
        return last["response"]

    def events(self, update: Update) -> str:
        start = [] if self._has_begun else [(kind, self._response()) for kind in ("created", "in_progress")]
        self._has_begun = True
        return self._written([*start, *self._add(delta for progress in update for delta in progress.deltas)])

    def last_events(self) -> str:
        return self._written(self._end())

    def error_events(self, error: ApiError) -> str:
        fault = {"code": "server_error", "message": error.body["error"]["message"]}
        return self._written([*self._close("incomplete"), ("failed", self._response("failed", error=fault))])

    def _add(self, deltas: Iterable[Delta | CallDelta]) -> Iterator[Event]:
        for delta in deltas:
            if not self._items or not self._items[-1].takes(delta):
                yield from self._close("completed")
                self._items.append(KINDS[delta.kind](delta, len(self._items)))
                yield from self._items[-1].open()
            yield self._items[-1].add(delta.text)

    def _close(self, status: str) -> Iterator[Event]:
        """Closes the last item. A call is complete only if the reply has it, whatever ended the reply."""
        for item in self._items[-1:]:
            if isinstance(item, FunctionCall):
                made = {call["id"] for call in self._job.generations[0].reply.tool_calls}
                status = "completed" if item.first.id in made else "incomplete"
            yield from item.close(status)

    def _end(self) -> Iterator[Event]:
        if self._job.generations[0].finish_reason == "length":
            yield from self._close("incomplete")
            details = {"reason": "max_output_tokens"}
            yield "incomplete", self._response("incomplete", incomplete_details=details, usage=self._usage())
        else:
            if not self._items:  # an agent would take an empty output as a reason to ask again
                yield from self._add([Delta("text", "")])
            yield from self._close("completed")
            yield "completed", self._response("completed", completed_at=int(time.time()), usage=self._usage())

    def _response(self, status: str = "in_progress", **fields: Any) -> dict[str, Any]:
        # Clients run every call in the output, so one that was cut off or malformed is left out.
        items = [
            each for each in self._items if each.status == "completed" or not isinstance(each, FunctionCall)
        ]
        state = {"status": status, "error": None, "incomplete_details": None, "usage": None}
        return {"response": self._head | state | {"output": [each.as_dict() for each in items]} | fields}

    def _usage(self) -> dict[str, Any]:
        prompt, cached, generated = usage_of(self._job)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": self._job.reasoning_tokens},
            "total_tokens": prompt + generated,
        }

    def _written(self, events: Iterable[Event]) -> str:
        return "".join(
            f"event: response.{kind}\n"
            + as_event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})
            for kind, fields in events
        )
