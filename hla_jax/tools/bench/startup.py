"""Times start-up, by model depth and for the command's first and later runs."""

import operator
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax

import hla_jax
from hla_jax.checkpoint.synthetic import write_random
from hla_jax.errors import HlaError
from hla_jax.families.presets import tiny_config
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.workers import Worker

DEPTHS = (13, 93)
_PROMPT = "The pass key is 48213. What is the pass key? The pass key is"
_IMPORTS = "-c", "import jax, flax.nnx"


def time_until_ready(folder: Path, backend: str) -> dict[str, float]:
    """Times `load`, a first prefill and one decode step, with nothing compiled before."""
    jax.config.update("jax_enable_compilation_cache", False)
    start = time.perf_counter()
    hla_jax.load(folder, backend=backend).generate(range(12), max_new_tokens=2, ignore_eos=True)
    return {"seconds": time.perf_counter() - start}


def measure_startup(settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    backend, rounds = settings.backend, settings.rounds
    folders = {depth: write_random(folder / str(depth), tiny_config(depth)) for depth in DEPTHS}
    seconds: dict[int, list[float]] = {depth: [] for depth in DEPTHS}
    for number in range(rounds):
        for depth in DEPTHS:
            say(f"round {number + 1} of {rounds}: {depth} layers")
            with Worker(folder / "workers.log", time_until_ready, folders[depth], backend) as worker:
                seconds[depth].append(worker.call(operator.itemgetter("seconds")))
    medians = {str(depth): statistics.median(seconds[depth]) for depth in DEPTHS}
    shallow, deep = medians.values()
    say("the command, beside the imports alone")
    command = _time_command(backend, 3 * rounds, folder)
    return {"ready_seconds": medians, "ratio": deep / shallow, "command": command}


def _time_command(backend: str, rounds: int, folder: Path) -> dict[str, float]:
    """The first run fills an empty compilation cache."""
    unset = "JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"
    env = {name: x for name, x in os.environ.items() if name not in unset}
    env |= {"XDG_CACHE_HOME": str(folder), "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    _seconds_to_output(("-c", "import hla_jax.cli"), env)  # so both sides have bytecode, however installed
    generate = "-m", "hla_jax.cli", "generate", "demo", _PROMPT, "--backend", backend, "-n", "1"
    first = _seconds_to_output(generate, env)
    pairs = [[_seconds_to_output(each, env) for each in (generate, _IMPORTS)] for _ in range(rounds)]
    second, imports = map(statistics.median, zip(*pairs, strict=True))
    return {"first": first, "second": second, "imports": imports, "ratio": second / imports}


def _seconds_to_output(arguments: tuple[str, ...], environment: dict[str, str]) -> float:
    """Times a Python process until it writes its first byte, or exits without one."""
    start, pipes = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, *arguments], env=environment, **pipes) as process:  # type: ignore[call-overload]
        process.stdout.read(1)
        seconds = time.perf_counter() - start
        errors = process.communicate()[1]
    if process.returncode:
        raise HlaError(f"python {' '.join(arguments)} failed: {errors.decode(errors='replace')[-500:]}")
    return seconds
