"""What the routes share: reading a JSON body, starting a job, and answering with its results."""

from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute
from starlette.responses import StreamingResponse

from hla_jax.errors import brief
from hla_jax.llm import LLM
from hla_jax.server import bodies
from hla_jax.server.errors import ApiError, api_error
from hla_jax.server.jobs import Job, Update
from hla_jax.server.middleware import RequestContext
from hla_jax.server.replies import CompletionWriter, JsonResponse, Writer
from hla_jax.server.service import Service
from hla_jax.server.sessions import Entry
from hla_jax.server.specs import RequestSpec
from hla_jax.server.tokenizing import TokenizerApi
from hla_jax.server.uploads import read_json

_LARGE_BODY_BYTES = 1 << 16
_TAIL_TOKENS = 16  # more than any tokenizer puts before a text


class _CheckedRequest(Request):
    async def json(self) -> Any:
        self.state.context.size = len(data := await self.body())
        if len(data) > _LARGE_BODY_BYTES:
            return await self.app.state.service.in_pool(read_json, data)
        return read_json(data)


class CheckedRoute(APIRoute):
    """A route whose body must be JSON within the limits."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def checked(given: Request) -> Response:
            request = _CheckedRequest(given.scope, given.receive)
            kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
            if self.body_field and await request.body() and kind != "application/json":
                reason = "the body must be JSON, with `Content-Type: application/json`"
                raise ApiError(415, "not_json", reason)
            return await handle(request)

        return checked


class Call:
    """The operations that routes share, bound to one request."""

    def __init__(self, request: Request) -> None:
        self.service: Service = request.app.state.service
        self.context: RequestContext = request.state.context

    @property
    def _is_large(self) -> bool:
        return self.context.size > _LARGE_BODY_BYTES

    def require_model(self, name: str | None) -> None:
        if name not in (None, ours := self.service.settings.name):
            reason = f"this server has {ours!r}, and not {brief(name)}"
            raise ApiError(404, "model_not_found", reason, "model")

    def session(self, session: str) -> Entry:
        return self.service.sessions.find(session, self.context.scope)

    async def ask_tokenizer(
        self, method: Callable[[TokenizerApi, Any], dict[str, Any]], body: Any
    ) -> Response:
        """Answers from the main model's tokenizer, in a pool."""
        self.require_model(body.model)
        await self.service.ready()
        api, compiles = self.service.tokenizer_api, getattr(body, "is_constrained", False)
        return await self.service.in_pool(
            lambda: JsonResponse(method(api, body)), is_long=self._is_large, compiles=compiles
        )

    async def start(self, entry: Entry | None = None, **fields: Any) -> Job:
        limit = self.service.settings.max_new_tokens
        spec = RequestSpec(scope=self.context.scope, max_new_tokens=limit, **fields)
        self.require_model(spec.generating.model if spec.generating else None)
        if entry:
            spec.session, spec.session_tail = entry.id, list(entry.tokens[-_TAIL_TOKENS:])
        self.context.job = job = await self.service.start(spec, self.context.began, self._is_large)
        self.context.cleanups.callback(self.service.cancel, job)
        return job

    async def append(self, entry: Entry, body: bodies.AppendBody) -> None:
        await (job := await self.start(entry, append=body, changes_session=True)).finish()
        entry.tokens = job.session_tokens

    async def answer(self, job: Job, kind: Callable[[Job, LLM, str], Writer] = CompletionWriter) -> Response:
        writer = kind(job, self.service.models[job.configuration], self.service.settings.name)
        if job.streams:
            first = await anext(updates := job.updates())  # until then, an error can set the HTTP status
            events = self._events(job, writer, first, updates)
            return StreamingResponse(events, 200, {"cache-control": "no-cache"}, "text/event-stream")
        await job.finish()
        if job.spec.logprobs is None and not job.spec.echoes:
            return JsonResponse(writer.whole())
        return await self.service.in_pool(lambda: JsonResponse(writer.whole()))

    async def _events(
        self, job: Job, writer: Writer, first: Update, later: AsyncIterator[Update]
    ) -> AsyncIterator[str]:
        async def written(update: Update) -> str:
            is_long = job.spec.echoes and any(progress.tokens.start == 0 for progress in update)
            return await self.service.in_pool(writer.events, update) if is_long else writer.events(update)

        yield await written(first)
        try:
            async for update in later:
                yield await written(update)
            yield writer.last_events()
        except Exception as error:
            self.context.error = api_error(error)
            yield writer.error_events(self.context.error)


async def _call(request: Request) -> Call:
    return Call(request)  # FastAPI would call the class itself in a thread


Caller = Annotated[Call, Depends(_call)]
