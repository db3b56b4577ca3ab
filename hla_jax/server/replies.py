"""Formats a job's results as a completion or a chat completion, whole or in streamed chunks."""

import abc
import json
import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from starlette.responses import JSONResponse

from hla_jax.engine.requests import Generation
from hla_jax.errors import without_surrogates
from hla_jax.llm import LLM
from hla_jax.prompts.replies import CallDelta
from hla_jax.server.bodies import StreamOptions
from hla_jax.server.errors import ApiError
from hla_jax.server.jobs import Job, Progress, Update
from hla_jax.server.logprobs import CompletionLogprobs, chat_logprobs, scored_prompt, scored_reply
from hla_jax.server.offsets import Echo, echo_of


class Usage(NamedTuple):
    prompt: int
    cached: int
    generated: int


def usage_of(job: Job) -> Usage:
    """Counts a job's tokens. A prompt counts once, however many choices it has."""
    firsts = job.generations[:: job.spec.n]
    return Usage(
        sum(request.prompt_tokens for request in firsts),
        sum(map(_cached_tokens, firsts)),
        sum(len(request.tokens) - request.prompt_tokens for request in job.generations),
    )


class JsonResponse(JSONResponse):
    """A JSON response that cannot fail on a lone surrogate."""

    def render(self, content: Any) -> bytes:
        text = json.dumps(content, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        return without_surrogates(text).encode()


class Writer(abc.ABC):
    """Formats one job's results for one API. The streaming methods return server-sent events."""

    @abc.abstractmethod
    def whole(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def events(self, update: Update) -> str: ...

    @abc.abstractmethod
    def last_events(self) -> str: ...

    @abc.abstractmethod
    def error_events(self, error: ApiError) -> str:
        """Ends a stream that has failed."""


def as_event(data: dict[str, Any]) -> str:
    # In ASCII, because some clients split lines at U+2028 too.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def whole_progress(choice: int, request: Generation) -> Progress:
    return Progress(choice, request.reply.deltas, range(len(request.tokens) - request.prompt_tokens), True)


class CompletionWriter(Writer):
    def __init__(self, job: Job, llm: LLM, model_name: str) -> None:
        body = job.spec.generating
        assert body
        self._job, self._spec, self._body = job, job.spec, body
        self._options = body.stream_options or StreamOptions()
        self._vocabulary = llm.tokenizer.vocabulary if llm.tokenizer else None
        self._logprobs: dict[int, CompletionLogprobs] = {}  # of each choice that has begun
        self._begun_calls: set[tuple[int, int]] = set()  # by choice and index
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if job.spec.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_kind if job.spec.chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": job.configuration,
        }

    def whole(self) -> dict[str, Any]:
        choices = [self._choice(whole_progress(*each)) for each in enumerate(self._job.generations)]
        return self._head | {"choices": choices, "usage": self._total_usage()}

    def events(self, update: Update) -> str:
        return "".join(as_event(self._chunk(progress)) for progress in update)

    def last_events(self) -> str:
        usage = self._head | {"choices": [], "usage": self._total_usage()}
        return (as_event(usage) if self._options.include_usage else "") + "data: [DONE]\n\n"

    def error_events(self, error: ApiError) -> str:
        return as_event(error.body)

    def _chunk(self, progress: Progress) -> dict[str, Any]:
        chunk = self._head | {"choices": [choice := self._choice(progress)]}
        if progress.is_last and not self._options.include_usage:  # where Moonshot's clients read it
            choice["usage"] = self._usage_so_far(progress)
        if self._options.include_usage and self._options.continuous_usage_stats:
            chunk["usage"] = self._usage_so_far(progress)
        return chunk

    def _usage_so_far(self, progress: Progress) -> dict[str, Any]:
        request = self._job.generations[progress.choice]
        return _usage_fields(Usage(request.prompt_tokens, _cached_tokens(request), progress.tokens.stop))

    def _total_usage(self) -> dict[str, Any]:
        details = {"completion_tokens_details": {"reasoning_tokens": self._job.reasoning_tokens}}
        return _usage_fields(usage_of(self._job)) | (details if self._spec.chat else {})

    def _choice(self, progress: Progress) -> dict[str, Any]:
        request, is_first = self._job.generations[progress.choice], progress.choice not in self._logprobs
        echo = self._echo(progress.choice) if is_first and self._spec.echoes else Echo()
        if is_first:
            self._logprobs[progress.choice] = CompletionLogprobs(
                self._vocabulary, echo, scored_prompt(request)
            )
        choice: dict[str, Any] = {"index": progress.choice}
        if not self._spec.chat:
            choice["text"] = echo.text + _joined(progress, "text")
        elif self._body.stream:
            choice["delta"] = _message(progress, is_first, list(self._call_chunks(progress)))
        else:
            choice["message"] = assistant_message(request)
        choice |= {"logprobs": None, "finish_reason": request.finish_reason if progress.is_last else None}
        if self._spec.logprobs is not None:
            scores = scored_reply(request, progress.tokens)
            choice["logprobs"] = (
                chat_logprobs(self._vocabulary, scores)
                if self._spec.chat
                else self._logprobs[progress.choice].add(scores, _joined(progress, "text"), progress.is_last)
            )
        if self._body.return_token_ids:
            choice["token_ids"] = [request.tokens[request.prompt_tokens + nth] for nth in progress.tokens]
        return choice

    def _call_chunks(self, progress: Progress) -> Iterator[dict[str, Any]]:
        """Yields one piece for each call that has grown. Only a call's first piece has its id and name."""
        for index, pieces in _by_call(progress.deltas).items():
            function = {"arguments": "".join(piece.text for piece in pieces)}
            if (progress.choice, index) in self._begun_calls:
                yield {"index": index, "function": function}
            else:
                self._begun_calls.add((progress.choice, index))
                function = {"name": pieces[0].name, **function}
                yield {"index": index, "id": pieces[0].id, "type": "function", "function": function}

    def _echo(self, choice: int) -> Echo:
        assert self._spec.completion
        prompt, request = self._spec.completion.prompts[choice // self._spec.n], self._job.generations[choice]
        given = prompt if isinstance(prompt, str) else None
        if given is not None and self._spec.logprobs is None:
            return Echo(given)
        return echo_of(self._vocabulary, request.tokens[: request.prompt_tokens], given)


def assistant_message(request: Generation) -> dict[str, Any]:
    """Returns a finished reply as a chat message."""
    return _message(whole_progress(0, request), True, request.reply.tool_calls)


def _message(progress: Progress, is_first: bool, calls: Sequence[dict[str, Any]]) -> dict[str, Any]:
    fields = {
        "content": _joined(progress, "text"),
        "reasoning_content": _joined(progress, "reasoning"),
        "tool_calls": calls,
    }
    start = {"role": "assistant", "content": ""} if is_first else {}
    return start | {key: value for key, value in fields.items() if value}


def _by_call(deltas: Iterable[object]) -> dict[int, list[CallDelta]]:
    calls: dict[int, list[CallDelta]] = {}
    for delta in deltas:
        if isinstance(delta, CallDelta):
            calls.setdefault(delta.index, []).append(delta)
    return calls


def _joined(progress: Progress, kind: str) -> str:
    return "".join(delta.text for delta in progress.deltas if delta.kind == kind)


def _cached_tokens(request: Generation) -> int:
    return min(request.cached_tokens or 0, request.prompt_tokens)


def _usage_fields(usage: Usage) -> dict[str, Any]:
    prompt, cached, generated = usage
    counts = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
    return counts | {"prompt_tokens_details": {"cached_tokens": cached}}
