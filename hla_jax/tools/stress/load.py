"""Runs each case alone, and then from many clients at once."""

import asyncio
import functools
import itertools
import math
import random
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from hla_jax.errors import ConfigError, brief, is_number, require_integer, require_share
from hla_jax.tools.stress.cases import Case, make_cases
from hla_jax.tools.stress.client import Answer, Client, Refused
from hla_jax.tools.stress.stalls import never_read, stay_silent

MAX_CLIENTS, MAX_SILENT, MAX_SECONDS, MAX_CASES = 1024, 8192, 3600, 10_000
LAST_CASE_SECONDS = 120  # a case still open this long after the load ends counts as hung
STALL_SECONDS = 120  # a stalled connection still open after this long counts as kept
_SETTLING_SECONDS, _BACK_OFF_SECONDS = 10, 0.25

Stall = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Load:
    clients: int
    seconds: float
    cases: int
    document_tokens: int
    disconnects: float
    seed: int
    stalled_readers: int = 0
    silent_connections: int = 0

    def __post_init__(self) -> None:
        require_integer("--clients", self.clients, 1, MAX_CLIENTS)
        require_integer("--stalled-readers", self.stalled_readers, 0, MAX_CLIENTS)
        require_integer("--silent-connections", self.silent_connections, 0, MAX_SILENT)
        require_integer("--cases", self.cases, 1, MAX_CASES)
        require_integer("--document-tokens", self.document_tokens, 64, 2**20)
        if self.cases * self.document_tokens > 2**30:
            raise ConfigError(f"--cases times --document-tokens must be at most {2**30:,}")
        if not (is_number(self.seconds) and 0 < self.seconds <= MAX_SECONDS):
            raise ConfigError(
                f"--seconds must be above 0 and at most {MAX_SECONDS}, not {brief(self.seconds)}"
            )
        require_share("--disconnects", self.disconnects)


class Timing(NamedTuple):
    kind: str
    at: float  # the first token's time, in seconds since the load began
    first_token: float
    later_tokens: list[float]


@dataclass
class Record:
    load: Load
    outcomes: Counter[str] = field(default_factory=Counter)
    """Counts of cases: "right", "wrong", "invalid" (by its schema), "left", "hung", or an HTTP status."""
    timings: list[Timing] = field(default_factory=list)
    samples: list[tuple[float, Counter[str]]] = field(default_factory=list)
    """The server's metrics over time. The last are from after the load."""
    stalls: Counter[str] = field(default_factory=Counter)
    """Counts of stalled readers and silent connections: "dropped" by the server, or "kept"."""


async def run_load(url: str, api_key: str | None, load: Load, say: Callable[[str], None]) -> Record:
    async with Client(url, api_key) as client:
        (model,) = (await client.call("GET", "/v1/models"))["data"]
        longest = min(load.document_tokens, max(model["max_model_len"] // 2, 64))
        cases = make_cases(load.cases, longest, model["takes_images"], load.seed)
        say(f"{len(cases)} cases, each alone")
        solo: list[list[Answer]] = [[] for _ in cases]
        for case, answers in zip(cases, solo, strict=True):
            await case.play(client, answers)
        say(f"{load.clients} clients for {load.seconds:g} s")
        stalls: list[Stall] = [functools.partial(never_read, url, api_key)] * load.stalled_readers
        stalls += [
            functools.partial(stay_silent, url, nth % 2 == 1) for nth in range(load.silent_connections)
        ]
        return await _Run(client, load, cases, solo).record(stalls)


class _Run:
    def __init__(self, client: Client, load: Load, cases: list[Case], solo: list[list[Answer]]) -> None:
        self._client, self._load, self._cases, self._solo = client, load, cases, solo
        self._record, self._began = Record(load), time.perf_counter()
        self._durations = deque([0.1], maxlen=100)

    @property
    def _now(self) -> float:
        return time.perf_counter() - self._began

    async def record(self, stalls: list[Stall]) -> Record:
        await self._sample()
        self._began = time.perf_counter()
        users = asyncio.gather(*map(self._user, range(self._load.clients)), *map(self._staller, stalls))
        while not (await asyncio.wait([users], timeout=min(1, self._load.seconds / 20)))[0]:
            await self._sample()
        await users
        end = self._now + _SETTLING_SECONDS
        while (await self._sample())["hla_held_pages"] and self._now < end:
            await asyncio.sleep(0.2)
        return self._record

    async def _sample(self) -> Counter[str]:
        try:
            metrics = await self._client.metrics()
        except Refused as refusal:
            self._record.outcomes[str(refusal.status)] += 1
            return Counter()
        self._record.samples.append((self._now, metrics))
        return metrics

    async def _user(self, number: int) -> None:
        rng = random.Random(f"{self._load.seed} {number}")
        while self._now < self._load.seconds:
            nth, disconnects = rng.randrange(len(self._cases)), rng.random() < self._load.disconnects
            disconnect_after = rng.random() * rng.choice(self._durations) if disconnects else None
            self._record.outcomes[outcome := await self._play(nth, disconnect_after)] += 1
            if outcome.isdecimal():
                await asyncio.sleep(_BACK_OFF_SECONDS)

    async def _staller(self, stall: Stall) -> None:
        """Stalls again whenever it is dropped. Only its first time is waited for after the load."""
        end = math.inf
        while self._now < end:
            try:
                await asyncio.wait_for(stall(), min(STALL_SECONDS, end - self._now))
                self._record.stalls["dropped"] += 1
            except TimeoutError:
                if self._now < end:
                    self._record.stalls["kept"] += 1
            except Refused as refusal:
                self._record.outcomes[str(refusal.status)] += 1
            end = self._load.seconds
            await asyncio.sleep(_BACK_OFF_SECONDS)

    async def _play(self, nth: int, disconnect_after: float | None) -> str:
        case, began, answers = self._cases[nth], self._now, list[Answer]()
        try:
            async with asyncio.timeout(disconnect_after or self._load.seconds + LAST_CASE_SECONDS - began):
                await case.play(self._client, answers)
            outcome = "right"
            self._durations.append(self._now - began)
        except TimeoutError:
            outcome = "left" if disconnect_after else "hung"
        except Refused as refusal:
            outcome = str(refusal.status)
        for answer, expected in zip(answers, self._solo[nth], strict=False):
            is_whole = outcome == "right" or answer is not answers[-1]
            if answer.tokens != expected.tokens[: None if is_whole else len(answer.tokens)]:
                outcome = "wrong"
            if answer.breaks_schema:
                outcome = "invalid"
            if answer.times:
                first, *later = (b - a for a, b in itertools.pairwise([answer.began, *answer.times]))
                self._record.timings.append(Timing(case.kind, answer.times[0] - self._began, first, later))
        return outcome
