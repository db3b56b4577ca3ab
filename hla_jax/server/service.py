"""Connects the routes, in the event loop, to the engine threads."""

import asyncio
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from hla_jax.engine.compile_count import CompilationCounter
from hla_jax.engine.images import require_room_for
from hla_jax.engine.stats import Stats
from hla_jax.errors import DeadlineError, HlaError
from hla_jax.llm import LLM
from hla_jax.prompts.inputs import PreparedPrompt
from hla_jax.server.canary import Canary, Result
from hla_jax.server.driver import Driver
from hla_jax.server.errors import ApiError, api_error, unavailable
from hla_jax.server.jobs import Job
from hla_jax.server.metrics import Metrics
from hla_jax.server.sessions import SessionRegistry
from hla_jax.server.settings import CANARY, MAIN, Settings
from hla_jax.server.specs import RequestSpec, prepare
from hla_jax.server.tokenizing import TokenizerApi
from hla_jax.server.worker import EngineWorker
from sharding.transfers import broadcast_bytes

Loaders = Mapping[str, Callable[[], LLM]]
Value = TypeVar("Value")
_STATS_SECONDS = 1


def warm_workers(loaders: Loaders) -> dict[str, EngineWorker]:
    workers = {name: EngineWorker(load()) for name, load in loaders.items()}
    for worker in workers.values():
        worker.llm.warm_up()
    broadcast_bytes(b"ready")
    return workers


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.metrics = settings, Metrics()
        self.canary = Canary(settings.canary) if settings.canary else None
        self.sessions = SessionRegistry(settings.session_seconds, functools.partial(self._send, MAIN))
        self.models: dict[str, LLM] = {}
        self.open_requests, self.max_open, self.began = 0, settings.max_open, int(time.time())
        self.is_draining = False
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._loop, self._started = asyncio.get_running_loop(), asyncio.Event()
        self._drivers: dict[str, Driver] = {}
        self._threads: list[threading.Thread] = []
        self._jobs: dict[Job, int] = {}
        self._numbers = itertools.count()
        self._refusal: ApiError | None = None
        self._pools = {
            kind: ThreadPoolExecutor(2, "hla-prompts") for kind in itertools.product((False, True), repeat=2)
        }
        self.metrics.open_requests.set_function(lambda: self.open_requests)
        self.metrics.sessions.set_function(lambda: len(self.sessions))
        self.metrics.canary_share.set_function(lambda: self.canary.share if self.canary else 0)

    @property
    def is_ready(self) -> bool:
        return bool(self.models) and not self.is_draining and not self._refusal

    @functools.cached_property
    def tokenizer_api(self) -> TokenizerApi:
        return TokenizerApi(self.models[MAIN].engine.prompts)

    def load(self, loaders: Loaders) -> None:
        self._spawn(lambda: self._loop.call_soon_threadsafe(self._drive, warm_workers(loaders)))

    async def ready(self) -> None:
        await self._started.wait()
        if self._refusal:
            raise self._refusal

    async def in_pool(
        self, function: Callable[..., Value], *arguments: Any, is_long: bool = True, compiles: bool = False
    ) -> Value:
        """Runs a function in a thread pool. Short work never waits for a large body or for a grammar."""
        return await self._loop.run_in_executor(self._pools[is_long, compiles], function, *arguments)

    async def start(self, spec: RequestSpec, arrived: float, is_large: bool) -> Job:
        """Submits a request. The caller must `cancel` the job, even if it has ended."""
        name = self.canary.pick() if self.canary and not spec.session else MAIN
        job, timeout = Job(spec, arrived, name, self.metrics, self._ended), spec.body.timeout
        try:
            async with asyncio.timeout(timeout and arrived + timeout - time.perf_counter()):
                await self.ready()
                prompts = await self._prompts_for(job, is_large)
        except TimeoutError:
            raise DeadlineError(f"the request did not start within its {timeout:g} s") from None
        await self.ready()
        job.last_update = time.perf_counter()
        spec.waited = job.last_update - arrived
        if spec.chat and jax.process_count() > 1:
            spec.chat_ids = prompts[0].tokens.ids, [span.start for span in prompts[0].tokens.images]
        self._jobs[job] = number = next(self._numbers)
        self._send(job.configuration, "submit", number, spec, prompts=prompts, job=job)
        return job

    async def _prompts_for(self, job: Job, is_large: bool) -> list[PreparedPrompt]:
        compiles = bool(job.spec.generating and job.spec.generating.is_constrained)
        prepared = functools.partial(self.in_pool, _prepared, job.spec, is_long=is_large, compiles=compiles)
        try:
            return await prepared(self.models[job.configuration])
        except HlaError as error:
            if not self.canary or job.configuration == MAIN:
                raise
            job.configuration, prompts = MAIN, await prepared(self.models[MAIN])
            self.metrics.errors.labels(CANARY, api_error(error).code).inc()  # main accepted the request
            self.canary.record(CANARY, Result(failed=True))
            return prompts

    def check_timeouts(self) -> None:
        self.sessions.expire()
        if self.canary and (times := [job.last_update for job in self._jobs if job.configuration == CANARY]):
            self.canary.check_wait(time.perf_counter() - min(times))

    def cancel(self, job: Job) -> None:
        if job in self._jobs:
            self._send(job.configuration, "cancel", self._jobs[job])

    async def refresh_stats(self) -> None:
        """Fetches each engine's stats. If a step takes too long, the previous ones are kept."""

        def receive(name: str, done: asyncio.Event, stats: Stats) -> None:
            self.metrics.stats[name] = stats
            self._loop.call_soon_threadsafe(done.set)

        answered = {name: asyncio.Event() for name in self.models}
        for name, done in answered.items():
            self._send(name, "report_stats", receive=functools.partial(receive, name, done))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_STATS_SECONDS):
                for done in answered.values():
                    await done.wait()

    def refuse_all(self, why: str) -> None:
        self._refusal = unavailable(why)
        self._started.set()
        for job in list(self._jobs):
            job.end(unavailable(why))

    def stop(self, seconds: float) -> bool:
        """Stops the engine threads, waits up to `seconds` for each, and returns whether all ended."""
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
        for driver in set(self._drivers.values()):
            driver.stop()
        for thread in self._threads:
            thread.join(seconds)
        return not any(thread.is_alive() for thread in self._threads)

    def _drive(self, workers: dict[str, EngineWorker]) -> None:
        # Two threads' collectives could reach the devices in different orders, and wait for each other.
        together = jax.process_count() > 1 or any(worker.llm.mesh for worker in workers.values())
        for group in [workers] if together else [{name: worker} for name, worker in workers.items()]:
            self._drivers |= dict.fromkeys(group, driver := Driver(group))
            self._spawn(driver.run)
        compilations = CompilationCounter()
        self.metrics.compilations.set_function(lambda: compilations.count)
        self.models = {name: worker.llm for name, worker in workers.items()}
        self._started.set()

    def _spawn(self, work: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(self._fail, error)

        self._threads.append(threading.Thread(target=guarded, name="hla-engine", daemon=True))
        self._threads[-1].start()

    def _fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_result(error)

    def _send(self, configuration: str, method: str, *arguments: Any, **local: Any) -> None:
        self._drivers[configuration].send(configuration, method, *arguments, **local)

    def _ended(self, job: Job) -> None:
        del self._jobs[job]
        status = api_error(job.error).status_code if job.error else 200
        if self.canary and not job.spec.session and (status in (200, 408) or status >= 500):
            self.canary.record(job.configuration, Result(status >= 500, job.token_seconds))


def _prepared(spec: RequestSpec, llm: LLM) -> list[PreparedPrompt]:
    prompts = prepare(llm, spec)
    for span in (span for prompt in prompts for span in prompt.tokens.images):
        require_room_for(span.picture)
    return prompts
