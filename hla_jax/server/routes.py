"""The HTTP routes."""

import functools
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from hla_jax.server import bodies, session_routes, tokenizing
from hla_jax.server.calls import Call, Caller, CheckedRoute
from hla_jax.server.canary import Canary
from hla_jax.server.errors import ApiError, unavailable
from hla_jax.server.middleware import Middleware
from hla_jax.server.replies import JsonResponse
from hla_jax.server.responses.body import ResponsesBody
from hla_jax.server.responses.writer import ResponsesWriter
from hla_jax.server.service import Service
from hla_jax.server.settings import MAIN

router = APIRouter(route_class=CheckedRoute)


@router.post("/v1/completions")
async def complete(body: bodies.CompletionBody, call: Caller) -> Response:
    return await call.answer(await call.start(completion=body))


@router.post("/v1/chat/completions")
async def chat(body: bodies.ChatBody, call: Caller) -> Response:
    return await call.answer(await call.start(chat=body))


@router.post("/v1/responses")
async def respond(body: ResponsesBody, call: Caller) -> Response:
    return await call.answer(await call.start(chat=body.as_chat()), functools.partial(ResponsesWriter, body))


@router.post("/tokenize")
async def tokenize(body: tokenizing.TokenizeBody, call: Caller) -> Response:
    return await call.ask_tokenizer(tokenizing.TokenizerApi.tokenize, body)


@router.post("/detokenize")
async def detokenize(body: tokenizing.DetokenizeBody, call: Caller) -> Response:
    return await call.ask_tokenizer(tokenizing.TokenizerApi.detokenize, body)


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


@router.get("/health/live")
async def live() -> dict[str, str]:
    return {"status": "live"}


@router.get("/health/ready")
async def ready(call: Caller) -> Response:
    if call.service.is_ready:
        return JsonResponse({"status": "ready"})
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
    app.include_router(session_routes.router)
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _reraise)  # the middleware answers every error
    app.add_middleware(Middleware, service=service)
    return app
