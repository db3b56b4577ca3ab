"""The HTTP routes."""

import json
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, StreamingResponse

from hla_jax.engine.sampling_params import MAX_PRIORITY
from hla_jax.errors import brief
from hla_jax.server import bodies
from hla_jax.server.canary import Canary
from hla_jax.server.errors import ApiError, api_error, unavailable
from hla_jax.server.jobs import Job, Update
from hla_jax.server.middleware import Middleware, RequestContext
from hla_jax.server.replies import ResponseWriter
from hla_jax.server.service import Service
from hla_jax.server.sessions import Entry
from hla_jax.server.settings import MAIN
from hla_jax.server.specs import RequestSpec
from hla_jax.server.uploads import document_pieces, read_json

_LARGE_BODY_BYTES = 1 << 16
_TEXT_BODY = {"requestBody": {"required": True, "content": {"text/plain": {"schema": {"type": "string"}}}}}


class _CheckedRequest(Request):
    async def json(self) -> Any:
        data = await self.body()
        self.state.context.is_large = is_large = len(data) > _LARGE_BODY_BYTES
        return await self.app.state.service.in_pool(read_json, data) if is_large else read_json(data)


class _CheckedRoute(APIRoute):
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

    def require_model(self, name: str | None) -> None:
        if name not in (None, ours := self.service.settings.name):
            reason = f"this server has {ours!r}, and not {brief(name)}"
            raise ApiError(404, "model_not_found", reason, "model")

    def session(self, session: str) -> Entry:
        return self.service.sessions.find(session, self.context.scope)

    async def start(self, entry: Entry | None = None, **body: Any) -> Job:
        limit = self.service.settings.max_new_tokens
        spec = RequestSpec(scope=self.context.scope, max_new_tokens=limit, **body)
        self.require_model(spec.generating.model if spec.generating else None)
        if entry:
            spec.session, spec.starts_session = entry.id, not entry.tokens
        self.context.job = job = await self.service.start(spec, self.context.began, self.context.is_large)
        self.context.cleanups.callback(self.service.cancel, job)
        return job

    async def append(self, entry: Entry, body: bodies.AppendBody) -> None:
        await (job := await self.start(entry, append=body)).finish()
        entry.tokens = job.session_tokens

    async def answer(self, job: Job) -> Response:
        writer = ResponseWriter(job, self.service.models[job.configuration], self.service.settings.name)
        if job.streams:
            first = await anext(updates := job.updates())  # until then, an error can set the HTTP status
            events = self._events(job, writer, first, updates)
            return StreamingResponse(events, 200, {"cache-control": "no-cache"}, "text/event-stream")
        await job.finish()
        if job.spec.logprobs is None and not job.spec.echoes:
            return JSONResponse(writer.whole())
        return await self.service.in_pool(lambda: JSONResponse(writer.whole()))

    async def _events(
        self, job: Job, writer: ResponseWriter, first: Update, later: AsyncIterator[Update]
    ) -> AsyncIterator[str]:
        async def written(update: Update) -> str:
            is_long = job.spec.echoes and any(progress.tokens.start == 0 for progress in update)
            chunks = writer.chunks(update)
            return await self.service.in_pool(_as_events, chunks) if is_long else _as_events(chunks)

        yield await written(first)
        try:
            async for update in later:
                yield await written(update)
            yield _as_events(writer.last_chunks()) + "data: [DONE]\n\n"
        except Exception as error:
            self.context.error = api_error(error)
            yield _as_events([self.context.error.body])


def _as_events(chunks: Iterable[dict[str, Any]]) -> str:
    return "".join(f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n" for chunk in chunks)


async def _call(request: Request) -> Call:
    return Call(request)  # FastAPI would call the class itself in a thread


Caller = Annotated[Call, Depends(_call)]
router = APIRouter(route_class=_CheckedRoute)


@router.post("/v1/completions")
async def complete(body: bodies.CompletionBody, call: Caller) -> Response:
    return await call.answer(await call.start(completion=body))


@router.post("/v1/chat/completions")
async def chat(body: bodies.ChatBody, call: Caller) -> Response:
    return await call.answer(await call.start(chat=body))


@router.get("/v1/models")
async def list_models(call: Caller) -> dict[str, Any]:
    return {"object": "list", "data": [await describe_model(call.service.settings.name, call)]}


@router.get("/v1/models/{name:path}")
async def describe_model(name: str, call: Caller) -> dict[str, Any]:
    call.require_model(name)
    await call.service.ready()
    llm = call.service.models[MAIN]
    fields = {"max_model_len": llm.context_limit, "takes_images": llm.image_placeholder is not None}
    return {"id": name, "object": "model", "created": call.service.began, "owned_by": "hla-jax", **fields}


@router.post("/v1/sessions")
async def open_session(call: Caller, body: bodies.OpenBody | None = None) -> dict[str, Any]:
    call.require_model(body.model if body else None)
    await call.service.ready()
    return call.service.sessions.describe(call.service.sessions.open(call.context.scope))


@router.get("/v1/sessions/{session}")
async def describe_session(session: str, call: Caller) -> dict[str, Any]:
    return call.service.sessions.describe(call.session(session))


@router.delete("/v1/sessions/{session}")
async def close_session(session: str, call: Caller) -> dict[str, Any]:
    call.service.sessions.close(call.session(session))
    return {"id": session, "object": "session", "deleted": True}


@router.post("/v1/sessions/{session}/append")
async def append(session: str, body: bodies.AppendBody, call: Caller) -> dict[str, Any]:
    async with call.service.sessions.using(entry := call.session(session), changes=True):
        with call.service.sessions.draft_of(entry) as draft:
            await call.append(draft, body)
    return call.service.sessions.describe(entry)


@router.post("/v1/sessions/{session}/document", openapi_extra=_TEXT_BODY)
async def upload(
    session: str,
    request: Request,
    call: Caller,
    priority: Annotated[int, Query(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] = 0,
) -> dict[str, Any]:
    """Appends the body's text to the session, and prefills it as it arrives."""
    async with call.service.sessions.using(entry := call.session(session), changes=True):
        with call.service.sessions.draft_of(entry) as draft:
            async for piece in document_pieces(request.headers.get("content-type", ""), request.stream()):
                await call.append(draft, bodies.AppendBody(prompt=piece, priority=priority))
    return call.service.sessions.describe(entry)


@router.post("/v1/sessions/{session}/completions")
async def ask(session: str, body: bodies.AskBody, call: Caller) -> Response:
    sessions, entry, cleanups = call.service.sessions, call.session(session), call.context.cleanups
    await cleanups.enter_async_context(sessions.using(entry, changes=body.keep))
    job = await call.start(entry, ask=body)
    if body.keep:
        job.on_success = lambda: setattr(entry, "tokens", job.session_tokens)
    return await call.answer(job)


@router.get("/health/live")
async def live() -> dict[str, str]:
    return {"status": "live"}


@router.get("/health/ready")
async def ready(call: Caller) -> Response:
    if call.service.is_ready:
        return JSONResponse({"status": "ready"})
    why = "shutting down" if call.service.is_draining else "loading and warming up"
    return unavailable(f"the server is {why}").response()


@router.get("/metrics")
async def metrics(call: Caller) -> Response:
    await call.service.refresh_stats()
    return Response(call.service.metrics.page(), media_type=CONTENT_TYPE_LATEST)


@router.get("/admin/canary")
async def describe_canary(call: Caller) -> dict[str, Any]:
    return _canary(call).status()


@router.put("/admin/canary")
async def set_canary_share(body: bodies.ShareBody, call: Caller) -> dict[str, Any]:
    _canary(call).set_share(body.share)
    return _canary(call).status()


def _canary(call: Call) -> Canary:
    if not call.service.canary:
        raise ApiError(404, "no_canary", "this server was started without --canary")
    return call.service.canary


async def _reraise(request: Request, error: Exception) -> Response:
    raise error


def make_app(service: Service) -> FastAPI:
    # No /docs or /redoc, which would load scripts from other sites.
    app = FastAPI(
        title="hla-jax", version=version("hla-jax"), docs_url=None, redoc_url=None, redirect_slashes=False
    )
    app.state.service = service
    app.include_router(router)
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _reraise)  # the middleware answers every error
    app.add_middleware(Middleware, service=service)
    return app
