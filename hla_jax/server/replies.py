"""Formats a job's results as an OpenAI response, whole or in streamed chunks."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hla_jax.llm import LLM
from hla_jax.server.jobs import Job, Progress
from hla_jax.server.logprobs import LogprobFormatter, scored_prompt, scored_reply


class Usage(NamedTuple):
    prompt: int
    cached: int
    generated: int


def usage_of(job: Job) -> Usage:
    """Counts a job's tokens. A prompt counts once, however many choices it has."""
    firsts = job.generations[:: job.spec.n]
    return Usage(
        sum(request.prompt_tokens for request in firsts),
        sum(min(request.cached_tokens or 0, request.prompt_tokens) for request in firsts),
        sum(len(request.tokens) - request.prompt_tokens for request in job.generations),
    )


class ResponseWriter:
    def __init__(self, job: Job, llm: LLM, model_name: str) -> None:
        body = job.spec.generating
        assert body
        self._job, self._spec, self._body = job, job.spec, body
        self._vocabulary = llm.tokenizer.vocabulary if llm.tokenizer else None
        self._formatters: dict[int, LogprobFormatter] = {}
        chat_kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if job.spec.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_kind if job.spec.chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
            "system_fingerprint": job.configuration,
        }

    def whole(self) -> dict[str, Any]:
        choices = [
            self._choice(Progress(nth, each.reply.deltas, range(len(each.tokens) - each.prompt_tokens), True))
            for nth, each in enumerate(self._job.generations)
        ]
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunks(self, updates: Sequence[Progress]) -> Iterator[dict[str, Any]]:
        return (self._head | {"choices": [self._choice(progress)]} for progress in updates)

    def last_chunks(self) -> Iterator[dict[str, Any]]:
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    def _usage(self) -> dict[str, Any]:
        prompt, cached, generated = usage_of(self._job)
        counts = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    def _choice(self, progress: Progress) -> dict[str, Any]:
        request, is_first = self._job.generations[progress.choice], progress.choice not in self._formatters
        if is_first:
            self._formatters[progress.choice] = LogprobFormatter(self._vocabulary)
        choice: dict[str, Any] = {"index": progress.choice}
        if self._spec.chat:
            choice["delta" if self._body.stream else "message"] = self._message(progress, is_first)
        else:
            echo = self._echo(progress.choice) if is_first and self._spec.echoes else ""
            choice["text"] = echo + _joined(progress, "text")
        choice |= {"logprobs": None, "finish_reason": request.finish_reason if progress.is_last else None}
        if self._spec.logprobs is not None:
            formatter = self._formatters[progress.choice]
            scores = [*(scored_prompt(request) if is_first else ()), *scored_reply(request, progress.tokens)]
            choice["logprobs"] = (formatter.for_chat if self._spec.chat else formatter.for_completion)(scores)
        if self._body.return_token_ids:
            choice["token_ids"] = [request.tokens[request.prompt_tokens + nth] for nth in progress.tokens]
        return choice

    def _message(self, progress: Progress, is_first: bool) -> dict[str, Any]:
        """Builds a chat message or delta. Tool calls are sent whole, in the last one."""
        message: dict[str, Any] = {"role": "assistant", "content": ""} if is_first else {}
        for key, kind in (("content", "text"), ("reasoning_content", "reasoning")):
            if text := _joined(progress, kind):
                message[key] = text
        if calls := progress.is_last and self._job.generations[progress.choice].reply.tool_calls:
            numbered = [{"index": nth, **call} for nth, call in enumerate(calls)]
            message["tool_calls"] = numbered if self._body.stream else calls
        return message

    def _echo(self, choice: int) -> str:
        assert self._spec.completion
        if isinstance(prompt := self._spec.completion.prompts[choice // self._spec.n], str):
            return prompt
        pieces = (self._vocabulary.token_bytes(token, True) for token in prompt) if self._vocabulary else ()
        return b"".join(pieces).decode(errors="replace")


def _joined(progress: Progress, kind: str) -> str:
    return "".join(delta.text for delta in progress.deltas if delta.kind == kind)
