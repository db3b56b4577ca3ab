"""Times the server: decode during a long prefill, many streams against one, and its overhead."""

import asyncio
import itertools
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import hla_jax
from hla_jax.evaluation.filler import filler
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.speed import SHAPES
from hla_jax.tools.bench.weights import write_weights
from hla_jax.tools.bench.workers import Worker
from hla_jax.tools.stress.client import Answer, Client
from hla_jax.tools.stress.local import local_server

SHAPE, STREAMS = "kimi-linear-cut", 8
_LONG_TOKENS, _SHORT_TOKENS, _IDLE_REQUESTS = 1 << 18, 64, 30
_STREAM_PROMPT_TOKENS = 4  # short, so that decode dominates the time
_ROUTE = "/v1/completions"


def measure_serving(settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    backend, new_tokens, rounds = settings.backend, settings.decode_tokens, settings.rounds
    report: dict[str, Any] = {"overhead": {}}
    with local_server("demo", "--backend", backend) as url:
        say("short requests, idle and beside a long prompt")
        report["stall"] = asyncio.run(_stall(url, settings.prompt_tokens or _LONG_TOKENS, new_tokens))
        report["overhead"]["demo"] = _overhead(url, "demo", backend, new_tokens, 10 * rounds, folder)
    say("writing random weights")
    (weights := folder / "weights").mkdir()
    write_weights(SHAPES[SHAPE].model, weights)
    with local_server(str(weights), "--backend", backend, "--engine", "device_tokens=65536") as url:
        say(f"{STREAMS} streams and one")
        report["streams"] = asyncio.run(_streams(url, new_tokens, rounds))
        say("the server and the library")
        report["overhead"][SHAPE] = _overhead(url, str(weights), backend, new_tokens, 10 * rounds, folder)
    return report


def _body(prompt: str | list[int], new_tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True}


async def _stall(url: str, long_tokens: int, new_tokens: int) -> dict[str, Any]:
    """Times back-to-back short requests during a long prefill, and on an idle server before and after."""
    rng = random.Random(0)
    async with Client(url) as client:

        async def short() -> Answer:
            return await client.generate(_ROUTE, _body(filler(rng, _SHORT_TOKENS), new_tokens + 1))

        documents = [filler(rng, long_tokens) for _ in range(2)]
        alone = await client.generate(_ROUTE, _body(documents[0], 1))
        idle, beside = [await short() for _ in range(_IDLE_REQUESTS)], []
        long = asyncio.create_task(client.generate(_ROUTE, _body(documents[1], 1)))
        while not long.done():
            beside.append(await short())
        idle += [await short() for _ in range(_IDLE_REQUESTS)]
    times = {"idle": _latencies(idle, alone), "beside": _latencies(beside, long.result())}
    return {"tokens": long_tokens, **times, "ratio": times["beside"]["p99"] / times["idle"]["p99"]}


def _latencies(answers: list[Answer], long: Answer) -> dict[str, float]:
    gaps = [later - earlier for each in answers for earlier, later in itertools.pairwise(each.times)]
    p50, p99 = np.percentile(gaps, [50, 99]).tolist()
    first = float(np.percentile([each.times[0] - each.began for each in answers], 99))
    return {"p50": p50, "p99": p99, "first_token_p99": first, "long_seconds": long.times[0] - long.began}


async def _streams(url: str, new_tokens: int, rounds: int) -> dict[str, Any]:
    """Times whole requests. Each stream has its own prompt, and so its own experts."""
    rng, speeds = np.random.default_rng(0), dict[int, list[float]]({1: [], STREAMS: []})
    async with Client(url) as client:
        for count in [*speeds] * rounds:
            prompts = rng.integers(256, size=(count, _STREAM_PROMPT_TOKENS)).tolist()
            start = time.perf_counter()
            answers = await asyncio.gather(*(client.generate(_ROUTE, _body(p, new_tokens)) for p in prompts))
            speeds[count].append(sum(len(each.tokens) for each in answers) / (time.perf_counter() - start))
    one, many = map(statistics.median, speeds.values())
    return {"count": STREAMS, "one": one, "many": many, "ratio": many / one}


def _library(source: str, backend: str) -> hla_jax.LLM:
    engine = hla_jax.EngineConfig(device_tokens=None if source == "demo" else 65_536)
    llm = hla_jax.load(source, backend=backend, engine=engine, progress=False)
    llm.warm_up()
    return llm


def _generate(llm: hla_jax.LLM, prompt: list[int], new_tokens: int) -> tuple[float, list[int]]:
    start = time.perf_counter()
    tokens = llm.generate(prompt, max_new_tokens=new_tokens, ignore_eos=True).tokens
    return time.perf_counter() - start, tokens


def _overhead(
    url: str, source: str, backend: str, new_tokens: int, pairs: int, folder: Path
) -> dict[str, Any]:
    """Times the library and the streaming server on the same fresh prompts, alternating which is first."""
    prompts = np.random.default_rng(1).integers(256, size=(pairs + 1, _SHORT_TOKENS)).tolist()

    async def served(prompt: list[int]) -> tuple[float, list[int]]:
        async with Client(url) as client:
            answer = await client.generate(_ROUTE, _body(prompt, new_tokens))
            return time.perf_counter() - answer.began, answer.tokens

    with Worker(folder / "library.log", _library, source, backend) as library:
        sides: list[tuple[str, Callable[[list[int]], tuple[float, list[int]]]]] = [
            ("library", lambda prompt: library.call(_generate, prompt, new_tokens)),
            ("server", lambda prompt: asyncio.run(served(prompt))),
        ]
        runs = [
            {name: run(prompt) for name, run in (sides if nth % 2 else sides[::-1])}
            for nth, prompt in enumerate(prompts)
        ][1:]
    return {
        **{name: statistics.median(each[name][0] for each in runs) for name, _ in sides},
        "ratio": statistics.median(each["server"][0] / each["library"][0] for each in runs),
        "same_tokens": all(each["server"][1] == each["library"][1] for each in runs),
    }
