"""An HTTP client that records when each streamed token arrives."""

import contextlib
import json
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from hla_jax.errors import HlaError

GREEDY = {"temperature": 0, "stream": True, "return_token_ids": True}


class Refused(HlaError):
    """A failed request. `status` is 0 if the connection failed."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the server answered {status}: {message}" if status else message)
        self.status = status


@dataclass
class Answer:
    """A streamed reply. It is filled as tokens arrive, so an abandoned one has its times too."""

    began: float = field(default_factory=time.perf_counter)
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    finish_reason: str | None = None
    breaks_schema: bool = False


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self._url, self._headers = url, {"authorization": f"Bearer {api_key}"} if api_key else {}

    async def __aenter__(self) -> Self:
        unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        self._http = aiohttp.ClientSession(self._url, headers=self._headers, **unlimited)  # type: ignore[arg-type]
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def call(self, method: str, route: str, **body: Any) -> Any:
        return json.loads(await self._text(method, route, **body))

    async def metrics(self) -> Counter[str]:
        """Returns the server's Prometheus metrics, each summed over its labels."""
        totals = Counter[str]()
        for family in text_string_to_metric_families(await self._text("GET", "/metrics")):
            for sample in family.samples:
                totals[sample.name] += sample.value  # type: ignore[assignment]
        return totals

    async def generate(self, route: str, body: dict[str, Any], answer: Answer | None = None) -> Answer:
        answer = answer or Answer()
        async with self._request("POST", route, json=body | GREEDY) as response:
            async for line in response.content:
                if line.startswith(b"data: [DONE]"):
                    await response.read()  # so that the connection can be used again
                    return answer
                if line.startswith(b"data: "):
                    _add(answer, json.loads(line.removeprefix(b"data: ")))
        raise Refused(0, "a stream ended early")

    async def _text(self, method: str, route: str, **body: Any) -> str:
        async with self._request(method, route, **body) as response:
            return await response.text()

    @contextlib.asynccontextmanager
    async def _request(self, method: str, route: str, **body: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._http.request(method, route, allow_redirects=False, **body) as response:
                if response.status != 200:
                    raise Refused(response.status, (await response.text(errors="replace"))[:300])
                yield response
        except aiohttp.ClientError as cause:
            raise Refused(0, f"the connection to {self._url} failed: {cause}") from None


def _add(answer: Answer, chunk: dict[str, Any]) -> None:
    if error := chunk.get("error"):
        raise Refused(500 if error["type"] == "server_error" else 400, error["message"])
    for choice in chunk["choices"]:
        answer.text += choice.get("text") or choice.get("delta", {}).get("content") or ""
        answer.finish_reason = choice["finish_reason"]
        answer.tokens += choice["token_ids"]
        answer.times += [time.perf_counter()] * len(choice["token_ids"])
