"""One configuration's engine, sessions and open requests. Only the driver's thread uses them.

All processes of a mesh get the same calls in the same order. Only process 0 has jobs.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from hla_jax.engine.engine import Event
from hla_jax.engine.options import SchedulingParams
from hla_jax.engine.requests import Generation, Request
from hla_jax.engine.stats import Stats
from hla_jax.errors import HlaError, PromptError
from hla_jax.llm import LLM
from hla_jax.prompts.inputs import PreparedPrompt, Tokens
from hla_jax.server.errors import ApiError, client_left, log_fault
from hla_jax.server.jobs import Job, Progress
from hla_jax.server.specs import RequestSpec, generations, prepare
from hla_jax.sessions.state import SessionState, state_after


def no_session() -> ApiError:
    return ApiError(404, "session_not_found", "there is no such session; it may have been closed, or expired")


def _log_or_raise(fault: Exception) -> None:
    if jax.process_count() > 1:  # the others may not have failed, and are then out of step
        raise fault
    log_fault(fault)


@dataclass
class _Work:
    spec: RequestSpec
    requests: Sequence[Request]
    context: Tokens | None  # all of the session's tokens before the reply
    job: Job | None
    unfinished: dict[int, int]  # engine request id -> index in `requests`
    reported: Counter[int] = field(default_factory=Counter)  # tokens so far, by choice

    def progress(self, event: Event) -> Progress:
        choice = self.unfinished[event.request_id]
        if event.finished:
            del self.unfinished[event.request_id]
        before = self.reported[choice]
        self.reported[choice] += len(event.tokens)
        return Progress(choice, event.deltas, range(before, self.reported[choice]), event.finished)


class EngineWorker:
    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self._works: dict[int, _Work] = {}
        self._sessions: dict[str, SessionState] = {}
        self._busy_seconds = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._works)

    def submit(
        self, number: int, spec: Any, prompts: Sequence[PreparedPrompt] | None = None, job: Job | None = None
    ) -> None:
        spec = RequestSpec.model_validate(spec)
        try:
            work = self._submit(spec, prompts or prepare(self.llm, spec), job)
        except Exception as error:
            if not isinstance(error, HlaError | ApiError):
                _log_or_raise(error)
            if job:
                job.end(error.with_traceback(None))  # its frames would hold a session's pages
            return
        self._works[number] = work
        if job:
            job.generations = [request for request in work.requests if isinstance(request, Generation)]

    def cancel(self, number: int) -> None:
        if number in self._works:
            self._end(number, client_left())

    def cancel_all(self) -> None:
        for number in list(self._works):
            self.cancel(number)
        self._sessions.clear()

    def copy_session(self, source: str | None, target: str) -> None:
        """Copies a session, or creates an empty one from None."""
        if source is None or source in self._sessions:
            self._sessions[target] = self._sessions[source] if source else SessionState()

    def close_session(self, session: str) -> None:
        self._sessions.pop(session, None)

    def report_stats(self, receive: Callable[[Stats], None] = lambda stats: None) -> None:
        """Reads the engine's stats. Every process must, because reading them also frees pages."""
        receive(self.llm.stats)

    def step(self) -> None:
        events = {event.request_id: event for event in self._step_engine()} if self._works else {}
        for number, work in list(self._works.items()):
            own = [events[each] for each in work.unfinished if each in events]
            updates = [work.progress(event) for event in own if not event.error]
            if work.job and work.spec.generating and updates:
                work.job.report(updates, self._busy_seconds)
            error = next((event.error for event in own if event.error), None)
            if error or not work.unfinished:
                self._end(number, error)

    def _step_engine(self) -> list[Event]:
        began, events = time.perf_counter(), []
        try:
            events = self.llm.engine.step()
        except Exception as error:
            _log_or_raise(error)
            error.__traceback__ = None  # a request keeps the error, whose frames would hold pages
        self._busy_seconds += time.perf_counter() - began
        return events

    def _submit(self, spec: RequestSpec, prompts: Sequence[PreparedPrompt], job: Job | None) -> _Work:
        state, context, cache = None, None, None
        if spec.session:
            if (state := self._sessions.get(spec.session)) is None:
                raise no_session()
            if spec.chat:  # its prompt has the whole history, which the template may have rewritten
                context, cache = prompts[0].tokens, state.cache_for(prompts[0].tokens)
            else:
                context, cache = state.followed_by(prompts[0].tokens, self.llm.engine.prompts), state.cache
            prompts = [prompts[0]._replace(tokens=context)]
            if spec.ask and not context.ids:
                raise PromptError("the session is empty; append a prompt first")
        requests: Sequence[Request] = (
            [state.prefill(prompts[0].tokens)]
            if state and spec.append
            else generations(self.llm, spec, prompts)
        )
        body = spec.body
        params = SchedulingParams(
            body.priority, body.timeout, spec.waited, spec.cache_scope, spec.changes_session
        )
        for request in requests:
            request.scheduling, request.start_cache = params, cache
        ids = self.llm.engine.submit_requests(requests)
        return _Work(spec, requests, context, job, {request_id: nth for nth, request_id in enumerate(ids)})

    def _end(self, number: int, error: Exception | None) -> None:
        work = self._works.pop(number)
        first, session = work.requests[0], work.spec.session
        if session in self._sessions and work.context and work.spec.changes_session and not error:
            self._sessions[session] = state_after(first, work.context, first.end_cache or first.start_cache)
        for request_id in work.unfinished:
            self.llm.engine.abort(request_id)
        for request in work.requests:  # a job lives on in one process only, and must hold no pages
            request.start_cache = request.end_cache = None
        if work.job:
            work.job.session_tokens = self._sessions.get(session or "", SessionState()).context.ids
            work.job.end(error)
