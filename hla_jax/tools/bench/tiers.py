"""Times decode with KV cache offloading (a tenth of the context on the device), and without."""

import dataclasses
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import hla_jax
from hla_jax.cache.session_cache import SessionCache
from hla_jax.engine.core import EngineCore
from hla_jax.engine.options import SchedulingParams
from hla_jax.engine.requests import Prefill
from hla_jax.evaluation import retrieval
from hla_jax.evaluation.filler import filler
from hla_jax.families import presets
from hla_jax.layers.model import Model
from hla_jax.prompts.inputs import Tokens
from hla_jax.tools.bench.decoding import Decoding, create_engine, load_model, random_cache, time_interleaved
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.weights import write_weights

RESIDENT = "resident"
TIERED: dict[str, dict[str, Any]] = {
    "host tier": {},
    "without prefetch": {"prefetch": False},
    "without importance": {"eviction": "lru"},
}
WIDE = {"k31-cut": presets.k31_cut()}
_DEMO_TOKENS, _WIDE_TOKENS, _DEMO_STEP_FACTOR, _TURNS, _PAIRS = 2**16, 2**17, 128, 32, 2000


class _Workload(NamedTuple):
    context: list[int]
    text: list[int]
    fill: Callable[[EngineCore, list[int]], SessionCache | None]


def measure_tiers(settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    backend, tokens, steps = settings.backend, settings.prompt_tokens, settings.decode_tokens
    say("demo")
    work = _lookups(tokens or _DEMO_TOKENS, steps * _DEMO_STEP_FACTOR)
    report = {"demo": _compare(load_model("demo", backend), work)}
    for name, config in WIDE.items():
        say(name)
        write_weights(config, folder)
        model = load_model(folder, backend)
        text = np.random.default_rng(0).integers(model.config.vocab_size, size=steps).tolist()
        report[name] = _compare(model, _Workload([0] * (tokens or _WIDE_TOKENS), text, random_cache))
    return report


def _lookups(tokens: int, steps: int) -> _Workload:
    """Builds prose with key-value pairs, then lookups. The nth pair is asked 1/n as often as the first."""
    rng = random.Random(0)
    pairs = [f" {key}={value} " for key, value in retrieval.pairs(rng, min(_PAIRS, tokens // 16 + 1)).items()]
    document = "".join(filler(rng, tokens // len(pairs) - len(pair) + 1) + pair for pair in pairs)
    rng.shuffle(pairs)
    asked = rng.choices(pairs, [1 / nth for nth in range(1, len(pairs) + 1)], k=steps)
    return _Workload(list(document.encode()[:tokens]), list("".join(asked).encode()[:steps]), _prefill)


def _prefill(engine: EngineCore, context: list[int]) -> SessionCache | None:
    request = Prefill(Tokens(context))
    request.scheduling = SchedulingParams(keeps_cache=True)
    for _ in engine.steps([request]):
        pass
    return request.end_cache


def _compare(model: Model, work: _Workload) -> dict[str, Any]:
    """The engines share weights. The first quarter of the steps is warm-up."""
    turn = max(1, len(work.text) // _TURNS)
    text = work.text[: len(work.text) // turn * turn]
    capacity, tenth = len(work.context) + len(text) + 128, len(work.context) // 10 or 1
    resident = hla_jax.EngineConfig(max_sequences=1, device_tokens=capacity)
    tiered = dataclasses.replace(resident, device_tokens=tenth, host_tokens=capacity)
    configs = {RESIDENT: resident} | {name: dataclasses.replace(tiered, **x) for name, x in TIERED.items()}
    engines = {name: create_engine(model, config) for name, config in configs.items()}
    decodings = {
        name: Decoding(engine, work.context, work.fill(engine, work.context), text)
        for name, engine in engines.items()
    }
    for decoding in decodings.values():
        decoding.time_steps(len(text) // turn // 4 * turn)
        decoding.seconds.clear()
    before = {name: engine.stats() for name, engine in engines.items()}
    seconds, rows = time_interleaved(decodings, turn), {}
    for name, decoding in decodings.items():
        old, new, steps = before[name], engines[name].stats(), len(decoding.seconds)
        device = {key: x - vars(old.tiers["device"])[key] for key, x in vars(new.tiers["device"]).items()}
        difference = np.subtract(decoding.logits, decodings[RESIDENT].logits)  # type: ignore[arg-type]
        rows[name] = {
            "token_seconds": seconds[name],
            "ratio": seconds[name] / seconds[RESIDENT],
            "logit_difference": float(np.abs(difference).max()),
            "per_token": {key: x / steps for key, x in device.items()}
            | {"prefetched": (new.prefetched_rows - old.prefetched_rows) / steps},
        }
    return {"tokens": len(work.context), "steps": steps, "engines": rows}
