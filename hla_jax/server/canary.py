"""Routes a share of requests to a second configuration, until it fails or slows down too much."""

import statistics
from collections import deque
from typing import Any, NamedTuple

from hla_jax.server.errors import log
from hla_jax.server.settings import CANARY, MAIN, CanarySettings

WINDOW, MIN_REQUESTS = 50, 10


class Result(NamedTuple):
    failed: bool
    token_seconds: float | None = None


class Canary:
    def __init__(self, settings: CanarySettings) -> None:
        self.share, self._settings = settings.share, settings
        self.stopped_because: str | None = None
        self._credit = 0.0
        self._recent = {name: deque[Result](maxlen=WINDOW) for name in (MAIN, CANARY)}

    def pick(self) -> str:
        """Picks a configuration. Canary turns are evenly spaced, so the share holds at low traffic too."""
        is_due, self._credit = divmod(self._credit + self.share + 1e-12, 1)
        return CANARY if is_due else MAIN

    def set_share(self, share: float) -> None:
        if self.stopped_because:  # it gets a fresh trial
            self._recent[CANARY].clear()
        self.share, self.stopped_because, self._credit = share, None, 0.0

    def record(self, configuration: str, result: Result) -> None:
        self._recent[configuration].append(result)
        if self.share and (fault := self._fault()):
            self._stop(fault)

    def check_wait(self, seconds: float) -> None:
        """Checks how long an open request has waited: a canary that hangs never records a result."""
        if self.share and seconds > self._settings.max_wait_seconds:
            self._stop(f"a request has waited {seconds:.3g} s for a token")

    def status(self) -> dict[str, Any]:
        return {"share": self.share, "stopped_because": self.stopped_because}

    def _stop(self, why: str) -> None:
        self.share, self.stopped_because, self._credit = 0.0, why, 0.0
        log.warning("The canary gets no more requests: %s.", why)

    def _fault(self) -> str | None:
        recent = self._recent[CANARY]
        failed = sum(each.failed for each in recent)
        if failed > self._settings.max_errors * max(len(recent), MIN_REQUESTS):
            return f"{failed} of its last {len(recent)} requests failed"
        ours, theirs = map(self._token_seconds, (CANARY, MAIN))
        if ours and theirs and ours > self._settings.max_slowdown * theirs:
            return f"it takes {ours / theirs:.1f} times as long for a token"
        return None

    def _token_seconds(self, configuration: str) -> float | None:
        known = [each.token_seconds for each in self._recent[configuration] if each.token_seconds]
        return statistics.median(known) if len(known) >= MIN_REQUESTS else None
