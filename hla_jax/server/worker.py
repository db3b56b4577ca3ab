"""One configuration's engine, sessions and open work. Only the driver's thread touches it.

The processes of a mesh are given the same calls in the same order, and only the first has jobs.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from hla_jax.engine.requests import Generation, Request
from hla_jax.engine.stats import Stats
from hla_jax.errors import HlaError, PromptError
from hla_jax.llm import LLM
from hla_jax.prompts.inputs import Tokens
from hla_jax.server.errors import ApiError, client_left, log_fault
from hla_jax.server.jobs import Job, Progress
from hla_jax.server.orders import Order, Prepared, generations, prepare
from hla_jax.sessions.state import State, after


def no_session() -> ApiError:
    return ApiError(404, "session_not_found", "there is no such session; it may have been closed, or expired")


def _survive(fault: Exception) -> None:
    if jax.process_count() > 1:  # the others may not have failed, and are then out of step
        raise fault
    log_fault(fault)


@dataclass
class _Work:
    order: Order
    requests: Sequence[Request]
    context: Tokens | None
    """For a session: all its tokens before the reply."""
    job: Job | None
    reported: dict[int, tuple[int, int, bool]] = field(default_factory=dict)
    """For each choice: its deltas, its tokens, and whether it has ended."""

    def news(self) -> list[Progress]:
        news = []
        for nth, request in enumerate(self.requests):
            if isinstance(request, Generation) and not request.error:
                deltas, tokens, ended = self.reported.get(nth, (0, 0, False))
                made = len(request.tokens) - request.prompt_tokens
                if (made, request.done) != (tokens, ended):
                    news.append(
                        Progress(nth, request.reply.deltas[deltas:], range(tokens, made), request.done)
                    )
                    self.reported[nth] = len(request.reply.deltas), made, request.done
        return news


class EngineWorker:
    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self._works: dict[int, _Work] = {}
        self._sessions: dict[str, State] = {}
        self._busy_seconds = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._works)

    def submit(
        self, number: int, order: Any, prompts: Sequence[Prepared] | None = None, job: Job | None = None
    ) -> None:
        order = Order.model_validate(order)
        try:
            work = self._work(order, prompts or prepare(self.llm, order), job)
            self.llm._engine.submit(work.requests)
        except Exception as error:
            if not isinstance(error, HlaError | ApiError):
                _survive(error)
            if job:
                job.end(error.with_traceback(None))  # whose frames would hold a session's pages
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
        """From None, an empty one."""
        if source is None or source in self._sessions:
            self._sessions[target] = self._sessions[source] if source else State()

    def close_session(self, session: str) -> None:
        self._sessions.pop(session, None)

    def report_stats(self, receive: Callable[[Stats], None] = lambda stats: None) -> None:
        """Every process does, since reading them also frees pages."""
        receive(self.llm.stats)

    def step(self) -> None:
        if any(not request.done for work in self._works.values() for request in work.requests):
            self._step_engine()
        for number, work in list(self._works.items()):
            if work.job and (news := work.news()):
                work.job.report(news, self._busy_seconds)
            error = next((request.error for request in work.requests if request.error), None)
            if error or all(request.done for request in work.requests):
                self._end(number, error)

    def _step_engine(self) -> None:
        began = time.perf_counter()
        try:
            self.llm._engine.step()
        except Exception as error:
            _survive(error)
            self.llm._engine.blame(error.with_traceback(None))
        self._busy_seconds += time.perf_counter() - began

    def _work(self, order: Order, prompts: Sequence[Prepared], job: Job | None) -> _Work:
        state, context = None, None
        if order.session:
            if (state := self._sessions.get(order.session)) is None:
                raise no_session()
            context = state.followed_by(prompts[0].tokens, self.llm._prompts)
            prompts = [prompts[0]._replace(tokens=context)]
            if order.ask and not context.ids:
                raise PromptError("the session is empty; append a prompt first")
        requests: Sequence[Request] = (
            [state.reading(prompts[0].tokens)]
            if state and order.append
            else generations(self.llm, order, prompts)
        )
        for request in requests:
            request.scope, request.priority = order.scope.encode(), order.body.priority
            request.timeout, request.waited = order.body.timeout, order.waited
            request.origin, request.keeps = state.kept if state else None, order.changes_session
        return _Work(order, requests, context, job)

    def _end(self, number: int, error: Exception | None) -> None:
        work = self._works.pop(number)
        first, session = work.requests[0], work.order.session
        if session in self._sessions and work.context and work.order.changes_session and not error:
            self._sessions[session] = after(first, work.context)
        for request in work.requests:  # a job lives on in one process only, and must hold no pages
            request.done, request.origin, request.kept = True, None, None
        if work.job:
            work.job.session_tokens = len(self._sessions.get(session or "", State()).context.ids)
            work.job.end(error)
