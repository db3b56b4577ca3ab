"""The routes under `/v1/sessions`."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from hla_jax.engine.sampling_params import MAX_PRIORITY
from hla_jax.server import bodies, settings
from hla_jax.server.calls import Caller, CheckedRoute
from hla_jax.server.errors import ApiError
from hla_jax.server.messages import Message
from hla_jax.server.replies import assistant_message
from hla_jax.server.uploads import document_pieces

_TEXT_BODY = {"requestBody": {"required": True, "content": {"text/plain": {"schema": {"type": "string"}}}}}
router = APIRouter(route_class=CheckedRoute)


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
        entry.require_text()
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
        entry.require_text()
        with call.service.sessions.draft_of(entry) as draft:
            async for piece in document_pieces(request.headers.get("content-type", ""), request.stream()):
                await call.append(draft, bodies.AppendBody(prompt=piece, priority=priority))
    return call.service.sessions.describe(entry)


@router.post("/v1/sessions/{session}/completions")
async def ask(session: str, body: bodies.AskBody, call: Caller) -> Response:
    sessions, entry, cleanups = call.service.sessions, call.session(session), call.context.cleanups
    await cleanups.enter_async_context(sessions.using(entry, changes=body.keep))
    entry.require_text()
    job = await call.start(entry, ask=body, changes_session=body.keep)
    if body.keep:
        job.on_success = lambda: setattr(entry, "tokens", job.session_tokens)
    return await call.answer(job)


@router.post("/v1/sessions/{session}/chat/completions")
async def chat_in_session(session: str, body: bodies.SessionChatBody, call: Caller) -> Response:
    """Answers the session's messages followed by these, and keeps both them and the reply."""
    sessions, entry, context = call.service.sessions, call.session(session), call.context
    await context.cleanups.enter_async_context(sessions.using(entry, changes=body.keep))
    entry.require_chat()
    context.size += entry.message_bytes
    if context.size > settings.MAX_BODY_BYTES:
        reason = f"the session's requests together are past the limit of {settings.MAX_BODY_BYTES >> 20} MiB"
        raise ApiError(413, "body_too_large", reason)
    messages = [*entry.messages, *body.messages]
    whole = bodies.ChatBody.checked(dict(body) | {"messages": messages, "keep": None})
    job = await call.start(entry, chat=whole, changes_session=body.keep)

    def keep() -> None:
        entry.messages = [*messages, _as_history(assistant_message(job.generations[0]))]
        entry.tokens, entry.message_bytes = job.session_tokens, context.size

    if body.keep:
        job.on_success = keep
    return await call.answer(job)


def _as_history(reply: dict[str, Any]) -> Message:
    """Returns a reply as an earlier message. A model may write a longer name than a request may hold."""
    calls = [
        call | {"function": call["function"] | {"name": call["function"]["name"][: settings.MAX_CALL_NAME]}}
        for call in reply.get("tool_calls", ())
    ]
    return Message.model_validate(reply | {"tool_calls": calls or None})
