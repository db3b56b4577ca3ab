"""Carries one request's output from the engine thread to the task that responds."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from hla_jax.engine.requests import Generation
from hla_jax.prompts.replies import CallDelta, Delta
from hla_jax.server.metrics import Metrics
from hla_jax.server.specs import ChatGeneration, RequestSpec


class Progress(NamedTuple):
    """The new output of one choice."""

    choice: int
    deltas: Sequence[Delta | CallDelta]
    tokens: range  # counted from the prompt's end
    is_last: bool


Update = Sequence[Progress]  # the output of one step


class Job:
    """A submitted request. The engine thread calls `report` and `end`; the event loop calls the rest."""

    def __init__(
        self,
        spec: RequestSpec,
        arrived: float,
        configuration: str,
        metrics: Metrics,
        on_end: Callable[["Job"], None],
    ) -> None:
        self.spec, self.configuration = spec, configuration
        self.generations: Sequence[Generation] = ()
        self.session_tokens: Sequence[int] = ()
        self.error: BaseException | None = None
        self.has_ended = False
        self.on_success: Callable[[], None] = lambda: None
        self.arrived = self.last_update = arrived
        self._metrics, self._on_end, self._loop = metrics, on_end, asyncio.get_running_loop()
        self._updates: asyncio.Queue[Update | None] = asyncio.Queue()
        self._latest: dict[int, tuple[float, float]] = {}  # wall and busy time of each choice's last token
        self._intervals, self._busy_seconds = 0, 0.0

    @property
    def streams(self) -> bool:
        return bool(self.spec.generating and self.spec.generating.stream)

    @property
    def token_seconds(self) -> float | None:
        """Mean inter-token latency, counting only the time that this job's engine was busy."""
        return self._busy_seconds / self._intervals if self._intervals else None

    @property
    def reasoning_tokens(self) -> int:
        """Counts each choice's tokens up to its last piece of reasoning."""
        return sum(each.reasoning_tokens for each in self.generations if isinstance(each, ChatGeneration))

    def report(self, update: Update, busy_clock: float) -> None:
        now = self.last_update = time.perf_counter()
        # With a draft, a step can give several tokens. All but its first then come after no wait.
        for choice in (progress.choice for progress in update for _ in progress.tokens):
            if latest := self._latest.get(choice):
                self._metrics.token_seconds.labels(self.configuration).observe(now - latest[0])
                self._intervals += 1
                self._busy_seconds += busy_clock - latest[1]
            elif not self._latest:
                self._metrics.first_token_seconds.labels(self.configuration).observe(now - self.arrived)
            self._latest[choice] = now, busy_clock
        if self.streams:
            self._loop.call_soon_threadsafe(self._updates.put_nowait, update)

    def end(self, error: BaseException | None = None) -> None:
        self._loop.call_soon_threadsafe(self._end, error)

    async def updates(self) -> AsyncIterator[Update]:
        """Yields progress until the job ends, and then raises its error, if any."""
        while (update := await self._updates.get()) is not None:
            yield update
        if self.error:
            raise self.error

    async def finish(self) -> None:
        async for _ in self.updates():
            pass

    def _end(self, error: BaseException | None) -> None:
        if not self.has_ended:
            self.error, self.has_ended = error, True
            if not error:
                self.on_success()
            self._updates.put_nowait(None)
            self._on_end(self)
