"""The server's lifecycle: listen, serve until stopped, and drain."""

import asyncio
import contextlib
import gc
import signal
import threading
import time
from collections.abc import Iterator

import uvicorn

from hla_jax.server.connections import Connections, listen
from hla_jax.server.driver import Driver
from hla_jax.server.errors import ApiError, log
from hla_jax.server.routes import make_app
from hla_jax.server.service import Loaders, Service, warm_workers
from hla_jax.server.settings import Settings

_TICK_SECONDS, _SHUTDOWN_SECONDS = 0.1, 5
_KEEP_ALIVE_SECONDS = 75  # longer than clients', so that they never write to a connection that is closing


class _Http(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's handlers close the socket at once, so /health/ready could not report the drain


class Server:
    """The HTTP server. Its socket is listening as soon as it is constructed."""

    def __init__(self, settings: Settings, loaders: Loaders) -> None:
        self._settings, self._loaders, self._socket = settings, loaders, listen(settings.host, settings.port)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.has_stray_threads = False
        self._stops = 0

    def stop(self, *_: object) -> None:
        """Lets open requests finish. A second call does not wait for them."""
        self._stops += 1

    def run(self) -> None:
        """Serves until stopped. If loading or an engine thread fails, raises that error."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self.stop)
        with self._socket:
            asyncio.run(self._serve())

    async def _serve(self) -> None:
        service = Service(self._settings)
        config = uvicorn.Config(
            make_app(service),
            http="h11",  # which bounds the headers
            ws="none",
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
            log_config=None,
            log_level="error",
            access_log=False,
        )
        connections = Connections(http := _Http(config), service.metrics, self._settings.stall_seconds)
        service.max_open = min(service.max_open, connections.limit * 3 // 4)  # the rest serve /health
        tasks = http.serve(sockets=[]), connections.serve(self._socket), self._announce(service)
        serving, accepting, announcing = map(asyncio.create_task, tasks)
        log.info("Listening on %s for up to %d connections", self.url, connections.limit)
        service.load(self._loaders)
        while not (self._stops or service.failure.done() or serving.done() or accepting.done()):
            service.check_timeouts()
            await asyncio.sleep(_TICK_SECONDS)
        await self._drain(service)
        service.refuse_all("the server is shutting down")
        accepting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await accepting
        self._socket.close()
        http.should_exit = True
        await asyncio.gather(serving, announcing)
        self.has_stray_threads = not await asyncio.to_thread(service.stop, _SHUTDOWN_SECONDS)
        if service.failure.done():
            raise service.failure.result()

    async def _announce(self, service: Service) -> None:
        with contextlib.suppress(ApiError):
            await service.ready()
            if threading.current_thread() is threading.main_thread():
                gc.freeze()  # a full collection of JAX's objects would pause every stream
            log.info("Ready to serve %s", self._settings.name)

    async def _drain(self, service: Service) -> None:
        service.is_draining, end = True, time.monotonic() + self._settings.drain_seconds
        log.info("Draining: %d requests are open", service.open_requests)
        while service.open_requests and time.monotonic() < end:
            if self._stops >= 2 or service.failure.done():
                return
            await asyncio.sleep(_TICK_SECONDS)


def follow(loaders: Loaders) -> None:
    """Runs a process other than 0, which follows process 0's commands until told to stop."""
    driver = Driver(warm_workers(loaders))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()
    driver.run()
