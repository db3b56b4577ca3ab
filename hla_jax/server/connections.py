"""Accepts a bounded number of connections, and drops those whose client stalls."""

import asyncio
import contextlib
import resource
import socket
import struct
import time
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from hla_jax.errors import ConfigError, brief
from hla_jax.server import settings
from hla_jax.server.metrics import Metrics

_ACCEPTED_AT_ONCE, _PAUSE_SECONDS = 32, 0.1
# The kernel would otherwise take megabytes, and hide for minutes whether the client reads.
_SEND_BUFFER_BYTES = 1 << 16


def connection_limit() -> int:
    """The most connections at once. A quarter of the process's files is left for other uses."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if files == resource.RLIM_INFINITY:
        return settings.MAX_CONNECTIONS
    return min(files * 3 // 4, settings.MAX_CONNECTIONS)


class _Connection(H11Protocol):
    """uvicorn's HTTP/1.1, which also notes since when it has waited for its client."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that the buffer only shrinks until `resume_writing`
        self.idle_since = self._last_read = time.monotonic()
        self._request_began: float | None = self.idle_since
        self._unsent = 0

    @property
    def is_idle(self) -> bool:
        """Whether no request is being answered. Part of the next one's headers may have come."""
        return self.cycle is None or self.cycle.response_complete

    def data_received(self, data: bytes) -> None:
        self._request_began = self._request_began or time.monotonic()
        super().data_received(data)

    def on_response_complete(self) -> None:
        self.idle_since, self._request_began = time.monotonic(), None  # uvicorn's keep-alive timer takes over
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._last_read, self._unsent = time.monotonic(), self.transport.get_write_buffer_size()
        super().pause_writing()

    def stall(self, seconds: float) -> str | None:
        """Names what the client has failed to do for this long, if anything."""
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if unsent < self._unsent:
            self._last_read, self._unsent = now, unsent
        if unsent:
            return "unread" if now - self._last_read > seconds else None
        return "silent" if self.is_idle and now - (self._request_began or now) > seconds else None


class Connections:
    """Replaces asyncio's accept loop, which takes connections until the process runs out of files."""

    def __init__(self, http: uvicorn.Server, metrics: Metrics, stall_seconds: float) -> None:
        self.limit = connection_limit()
        self._http, self._metrics, self._stall_seconds = http, metrics, stall_seconds
        self._open: set[Any] = http.server_state.connections
        metrics.connections.set_function(lambda: len(self._open))

    async def serve(self, listener: socket.socket) -> None:
        """Runs until it is cancelled."""
        listener.setblocking(False)
        await asyncio.gather(self._accept(listener), self._drop_stalled())

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            admitted: list[socket.socket] = []
            for client in await self._next_clients(listener):
                if len(self._open) + len(admitted) < self.limit or self._make_room():
                    admitted.append(client)
                else:
                    self._metrics.dropped_connections.labels("limit").inc()
                    client.close()
            await asyncio.gather(*(loop.connect_accepted_socket(self._protocol, each) for each in admitted))
            await asyncio.sleep(0)  # nothing above need yield, and dropped connections close in the next turn

    async def _next_clients(self, listener: socket.socket) -> list[socket.socket]:
        try:
            clients = [(await asyncio.get_running_loop().sock_accept(listener))[0]]
        except OSError:  # other files have used up the limit, or the client has left already
            self._make_room()
            await asyncio.sleep(_PAUSE_SECONDS)
            return []
        with contextlib.suppress(OSError):  # no more are queued
            while len(clients) < min(_ACCEPTED_AT_ONCE, self.limit // 4):
                clients.append(listener.accept()[0])
        return clients

    def _protocol(self) -> _Connection:
        return _Connection(self._http.config, self._http.server_state, {})

    def _make_room(self) -> bool:
        """Drops the connection that has been idle longest, so that silent ones cannot keep others out."""
        idle = [each for each in self._open if each.is_idle]
        if idle:
            self._drop(min(idle, key=lambda each: each.idle_since), "limit")
        return bool(idle)

    async def _drop_stalled(self) -> None:
        while True:
            await asyncio.sleep(min(1, self._stall_seconds / 4))
            for connection in list(self._open):
                if reason := connection.stall(self._stall_seconds):
                    self._drop(connection, reason)

    def _drop(self, connection: _Connection, reason: str) -> None:
        self._metrics.dropped_connections.labels(reason).inc()
        self._open.discard(connection)
        if connection.transport.get_write_buffer_size():  # reset it, or the kernel keeps what it has taken
            client = connection.transport.get_extra_info("socket")
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.transport.abort()  # `close` would wait for the client to read


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except (OSError, TypeError, ValueError) as cause:
        raise ConfigError(f"cannot listen on {brief(host)}, port {port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each token would wait for an ACK
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    return listener
