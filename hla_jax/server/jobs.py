"""One request's work, between the thread that steps the engine and the task that answers."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

from hla_jax.engine.requests import Generation
from hla_jax.prompts.replies import Delta
from hla_jax.server.metrics import Metrics
from hla_jax.server.orders import Order


class Progress(NamedTuple):
    """What is new in one choice."""

    choice: int
    deltas: Sequence[Delta]
    tokens: range
    """Counted from the prompt's end."""
    is_last: bool


class Job:
    """`report` and `end` are for the engine's thread."""

    def __init__(
        self,
        order: Order,
        arrived: float,
        configuration: str,
        metrics: Metrics,
        on_end: Callable[["Job"], None],
    ) -> None:
        self.order, self.configuration = order, configuration
        self.generations: Sequence[Generation] = ()
        self.session_tokens = 0
        self.error: BaseException | None = None
        self.has_ended = False
        self.on_success: Callable[[], None] = lambda: None
        self.arrived = self.last_news = arrived
        self._metrics, self._on_end, self._loop = metrics, on_end, asyncio.get_running_loop()
        self._news: asyncio.Queue[Sequence[Progress] | None] = asyncio.Queue()
        self._latest: dict[int, tuple[float, float]] = {}  # each choice's last token, on both clocks
        self._intervals, self._busy_seconds = 0, 0.0

    @property
    def streams(self) -> bool:
        return bool(self.order.generating and self.order.generating.stream)

    @property
    def token_seconds(self) -> float | None:
        """The mean time that its own engine took for a token after the first."""
        return self._busy_seconds / self._intervals if self._intervals else None

    def report(self, news: Sequence[Progress], busy_clock: float) -> None:
        now = self.last_news = time.perf_counter()
        for choice, *_ in (progress for progress in news if progress.tokens):
            if latest := self._latest.get(choice):
                self._metrics.token_seconds.labels(self.configuration).observe(now - latest[0])
                self._intervals += 1
                self._busy_seconds += busy_clock - latest[1]
            elif not self._latest:
                self._metrics.first_token_seconds.labels(self.configuration).observe(now - self.arrived)
            self._latest[choice] = now, busy_clock
        if self.streams:
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)

    def end(self, error: BaseException | None = None) -> None:
        self._loop.call_soon_threadsafe(self._end, error)

    async def news(self) -> AsyncIterator[Sequence[Progress]]:
        """Until the end, and then raises its error."""
        while (news := await self._news.get()) is not None:
            yield news
        if self.error:
            raise self.error

    async def finish(self) -> None:
        async for _ in self.news():
            pass

    def _end(self, error: BaseException | None) -> None:
        if not self.has_ended:
            self.error, self.has_ended = error, True
            if not error:
                self.on_success()
            self._news.put_nowait(None)
            self._on_end(self)
