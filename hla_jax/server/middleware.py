"""ASGI middleware for API keys, the limit on open requests, client disconnects and the access log."""

import asyncio
import contextlib
import hashlib
import time
import urllib.parse
from dataclasses import dataclass, field

import anyio
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hla_jax.server import settings
from hla_jax.server.errors import ApiError, api_error, client_left, log, log_fault, unavailable
from hla_jax.server.jobs import Job
from hla_jax.server.replies import usage_of
from hla_jax.server.service import Service


@dataclass
class RequestContext:
    """The state of one HTTP request, available as `request.state.context`."""

    scope: str = ""  # the API key's digest
    began: float = field(default_factory=time.perf_counter)
    size: int = 0  # bytes of JSON that its prompt comes from
    job: Job | None = None
    error: ApiError | None = None
    cleanups: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    """Callbacks that run after the last byte of the response."""


class _Connection:
    """Limits the body's size and slowness, and then watches for a disconnect."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self.status: int | None = None
        self.cancel_scope = anyio.CancelScope()
        self._receive, self._send, self._bytes, self._is_answered = receive, send, 0, False
        self._patience: float = settings.BODY_SILENCE_SECONDS  # waiting spends it, and data earns it back
        self._watcher: asyncio.Task[None] | None = None

    async def receive(self) -> Message:
        if self._watcher:
            await anyio.sleep_forever()
        most, rate = settings.BODY_SILENCE_SECONDS, settings.MIN_BODY_BYTES_PER_SECOND
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._patience):
                message = await self._receive()
        except TimeoutError:
            reason = f"the body fell {most} s behind the least rate of {rate:,} bytes a second"
            raise ApiError(408, "body_timeout", reason) from None
        size = len(message.get("body", b""))
        self._patience = min(self._patience - (time.monotonic() - began) + size / rate, most)
        self._bytes += size
        _require_size(self._bytes)
        if not message.get("more_body"):
            self._watcher = asyncio.create_task(self._watch())
        return message

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        self._is_answered = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def _watch(self) -> None:
        await self._receive()
        if not self._is_answered:
            self.cancel_scope.cancel()


class Middleware:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service, admin_key = app, service, service.settings.admin_key
        # Digests are compared, so the time of a comparison says nothing about a key.
        self._keys = set(map(_digest, service.settings.api_keys))
        self._admin = admin_key and _digest(admin_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context, connection = RequestContext(), _Connection(receive, send)
        scope["state"] = {"context": context}
        try:
            async with context.cleanups:
                context.cleanups.callback(connection.close)
                self._admit(scope, context)
                with connection.cancel_scope:
                    await self._app(scope, connection.receive, connection.send)
                if connection.cancel_scope.cancelled_caught:
                    context.error = client_left()
        except Exception as error:
            context.error = client_left() if isinstance(error, ClientDisconnect) else api_error(error)
            if context.error.code == "internal_error":
                log_fault(error)
        if context.error and connection.status is None:
            await context.error.response()(scope, receive, connection.send)
        self._record(scope, context, connection.status or 0, time.perf_counter() - context.began)

    def _admit(self, scope: Scope, context: RequestContext) -> None:
        path, headers, service = scope["path"], Headers(scope=scope), self._service
        if path.startswith("/health/"):
            return
        context.scope = self._authenticate(path, headers)
        if (length := headers.get("content-length", "")).isdecimal():
            _require_size(int(length))
        if scope["method"] == "POST":
            if service.is_draining:
                raise unavailable("the server is shutting down")
            if service.open_requests >= service.max_open:
                reason = f"{service.open_requests} requests are open; try again later"
                raise ApiError(429, "queue_full", reason)
            service.open_requests += 1
            context.cleanups.callback(self._leave)

    def _authenticate(self, path: str, headers: Headers) -> str:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = _digest(key.strip()) if scheme.lower() == "bearer" else None
        if path.startswith("/admin/") and (self._keys or self._admin or self._service.settings.allow_open):
            if not self._admin or given != self._admin:
                raise ApiError(403, "not_admin", "this route needs the key that --admin-key names")
        elif self._keys:
            if given is None or given not in self._keys:
                raise ApiError(401, "invalid_api_key", "give an API key, as `Authorization: Bearer KEY`")
            return given
        elif "origin" in headers and not (self._service.settings.allow_open or _is_local(headers["origin"])):
            # Any web page can make a browser post to loopback.
            reason = "without API keys, other sites' pages may not call this server"
            raise ApiError(403, "foreign_origin", reason)
        return ""

    def _leave(self) -> None:
        self._service.open_requests -= 1

    def _record(self, scope: Scope, context: RequestContext, status: int, seconds: float) -> None:
        """Updates the metrics and the log. It uses the route's pattern, so no client input is logged."""
        route = f"{scope['method']} {scope['route'].path}" if "route" in scope and status != 405 else "other"
        job, error, metrics = context.job, context.error, self._service.metrics
        name, status = job.configuration if job else settings.MAIN, error.status_code if error else status
        metrics.requests.labels(name, route, status).inc()
        if error:
            metrics.errors.labels(name, error.code).inc()
        usage = usage_of(job)._asdict() if job and job.generations else {}
        for kind, count in usage.items():
            metrics.tokens.labels(name, kind).inc(count)
        if error or scope["method"] != "GET":
            fields = {"configuration": job and name, **usage, "error": error and error.code}
            text = "".join(f" {key}={value}" for key, value in fields.items() if value is not None)
            log.info("%s %d %.3f s%s", route, status, seconds, text)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _is_local(origin: str) -> bool:
    try:
        return settings.is_loopback(urllib.parse.urlsplit(origin).hostname or "")
    except ValueError:
        return False


def _require_size(size: int) -> None:
    if size > settings.MAX_BODY_BYTES:
        reason = f"the body is past the limit of {settings.MAX_BODY_BYTES >> 20} MiB"
        raise ApiError(413, "body_too_large", reason)
