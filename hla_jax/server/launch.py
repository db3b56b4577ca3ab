"""The server's lifecycle: listen, serve until stopped, and drain."""

import asyncio
import contextlib
import gc
import signal
import socket
import threading
import time
from collections.abc import Iterator

import uvicorn

from hla_jax.errors import ConfigError, brief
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
        self._settings, self._loaders, self._socket = settings, loaders, _listen(settings.host, settings.port)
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
        http = _Http(config)
        serving, announcing = map(asyncio.create_task, (http.serve([self._socket]), self._announce(service)))
        log.info("Listening on %s", self.url)
        service.load(self._loaders)
        while not (self._stops or service.failure.done() or serving.done()):
            service.check_timeouts()
            await asyncio.sleep(_TICK_SECONDS)
        await self._drain(service)
        service.refuse_all("the server is shutting down")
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


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except (OSError, TypeError, ValueError) as cause:
        raise ConfigError(f"cannot listen on {brief(host)}, port {port}: {cause}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each token would wait for an ACK
    return listener
