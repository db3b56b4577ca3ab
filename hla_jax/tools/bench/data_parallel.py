"""Times a batch's decode on two processes with a core each, on `dp=2`, beside one process on one core."""

import contextlib
import gc
import operator
import os
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import hla_jax
from hla_jax.jax_internals import bind_cpu_collectives
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.speed import SHAPES
from hla_jax.tools.bench.weights import write_weights
from hla_jax.tools.bench.workers import Worker

SHAPE, BATCHES, PROMPT_TOKENS = "kimi-linear-cut", (8, 32, 128), 4
ONE_CORE, TWO_RANKS, TWO_CORES = "1 process, 1 core", "dp=2, a core each", "1 process, 2 cores"
_LOOPBACK = "127.0.0.1"
_UNTIMED_TOKENS = 4  # of each request. After them all is compiled, and each turn starts a step and ends one


class _Process(NamedTuple):
    cores: list[int]
    coordinator: str | None = None
    rank: int = 0


def measure_data_parallel(settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    """The contenders take turns in each round. A speed-up is the median of the rounds' ratios."""
    cores = sorted(os.sched_getaffinity(0))[:2] if hasattr(os, "sched_getaffinity") else []
    if len(cores) < 2:
        return {
            "batches": {},
            "skipped": {TWO_RANKS: "it needs two cores, and Linux to pin processes to them"},
        }
    say("writing random weights")
    write_weights(SHAPES[SHAPE].model, folder)
    coordinator = f"{_LOOPBACK}:{_free_port()}"
    contenders = {
        ONE_CORE: [_Process(cores[:1])],
        TWO_RANKS: [_Process([core], coordinator, rank) for rank, core in enumerate(cores)],
        TWO_CORES: [_Process(cores)],
    }
    batches = {}
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(cores)) as threads:

        def start(process: _Process) -> Worker:
            os.sched_setaffinity(0, process.cores)  # of this thread, so all of the child's threads inherit it
            return stack.enter_context(Worker(folder / "workers.log", _Contender, folder, settings, process))

        def on_each(group: list[Worker], method: Callable[..., Any], count: int) -> Any:
            first, *_ = threads.map(lambda worker: worker.call(method, count), group)
            return first

        workers = {name: list(threads.map(start, processes)) for name, processes in contenders.items()}
        steps = settings.decode_tokens
        for batch in BATCHES:
            say(f"a batch of {batch}, loading")
            for group in workers.values():
                on_each(group, _Contender.load, batch)
            rounds = []
            for number in range(1, settings.rounds + 1):
                say(f"a batch of {batch}, round {number} of {settings.rounds}")
                rounds.append({name: on_each(own, _Contender.decode, steps) for name, own in workers.items()})
            batches[batch] = {name: _summary(name, rounds) for name in workers}
    return {"shape": SHAPE, "batches": batches}


def _summary(name: str, rounds: list[dict[str, Any]]) -> dict[str, Any]:
    speeds = [each[name]["speed"] for each in rounds]
    same = map(operator.eq, rounds[-1][name]["replies"], rounds[-1][ONE_CORE]["replies"])
    return {
        "tokens_per_second": statistics.median(speeds),
        "speed_up": statistics.median(each[name]["speed"] / each[ONE_CORE]["speed"] for each in rounds),
        "same_replies": statistics.fmean(same),
        "cores": rounds[-1][name]["cores"],
        "rounds": speeds,
    }


def _free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as server:
        return int(server.getsockname()[1])


class _Contender:
    """One process of a contender."""

    def __init__(self, weights: Path, settings: Settings, process: _Process) -> None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 1)
        if address := process.coordinator:
            bind_cpu_collectives(_LOOPBACK)
            options: Any = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
            jax.distributed.initialize(address, 2, process.rank, **options)
        self._weights, self._backend = weights, settings.backend
        self._prompt_tokens = settings.prompt_tokens or PROMPT_TOKENS
        # The first requests decode while the last are prefilled, and none may end before the timing does.
        self._new_tokens = settings.decode_tokens + 8 * self._prompt_tokens + 2 * _UNTIMED_TOKENS
        self._llm: Any = None
        self._prompts: list[list[int]] = []

    def load(self, batch: int) -> None:
        """Makes an engine whose full step is this batch, so that no contender computes padding."""
        self._llm, ranks = None, jax.process_count()
        gc.collect()
        tokens = batch * (self._prompt_tokens + self._new_tokens + hla_jax.EngineConfig().page_size)
        engine = hla_jax.EngineConfig(
            max_sequences=batch,
            step_tokens=batch // ranks,
            device_tokens=tokens,
            prefix_cache=False,
            max_slowdown=None,
        )
        mesh = f"dp={ranks}" if ranks > 1 else None
        self._llm = hla_jax.load(
            self._weights, backend=self._backend, mesh=mesh, engine=engine, progress=False
        )
        shape = batch, self._prompt_tokens
        self._prompts = np.random.default_rng(0).integers(self._llm.config.vocab_size, size=shape).tolist()

    def decode(self, steps: int) -> dict[str, Any]:
        """Returns the tokens per second of steps in which every request decodes, and the replies."""
        engine = self._llm.engine
        replies: dict[Any, list[int]] = {
            engine.submit(each, max_new_tokens=self._new_tokens, ignore_eos=True): []
            for each in self._prompts
        }

        def step() -> int:
            events = engine.step()
            for event in events:
                if event.error:
                    raise event.error
                replies[event.request_id] += event.tokens
            return sum(len(event.tokens) for event in events)

        while min(map(len, replies.values())) < _UNTIMED_TOKENS:
            step()
        start = time.perf_counter()
        tokens = sum(step() for _ in range(steps))
        seconds = time.perf_counter() - start
        assert tokens == steps * len(replies)
        for request_id in replies:
            engine.abort(request_id)
        while engine.busy:
            engine.step()
        jax.block_until_ready(jax.live_arrays())  # a step that ran ahead must not slow the next contender
        cores = len(os.sched_getaffinity(0))
        return {"speed": tokens / seconds, "replies": [x[:steps] for x in replies.values()], "cores": cores}
