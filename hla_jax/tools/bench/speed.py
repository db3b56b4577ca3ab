"""Times prefill and decode, against other engines and the machine's roofline."""

import contextlib
import functools
import importlib.util
import operator
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

import hla_jax
import pallas_kernels as pk
from hla_jax.families import presets
from hla_jax.tools.bench import contenders, work
from hla_jax.tools.bench.gguf_export import export_gguf
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.weights import checkpoint_bytes, write_weights
from hla_jax.tools.bench.workers import Worker
from pallas_kernels.cpu import limits

OURS, LLAMA_CPP = "hla-jax", "llama.cpp"
TRANSFORMERS = ("transformers float32", "transformers bfloat16")
PHASES = ("prefill", "decode")
_CHECKED_TOKENS, _TRIAL_STEPS = 32, 3


@dataclass(frozen=True)
class Shape:
    model: dict[str, Any] | str
    """A config, which gets random weights, or a Hugging Face id."""
    peers: tuple[str, ...]
    prompt_tokens: int = 1024
    transformers_class: str = "KimiLinearForCausalLM"
    transformers_step: int = 2**20
    """The prefill chunk of `transformers`, whose KDA holds several 2 MB tensors per token for GLM."""


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {
    "kimi-linear-cut": Shape(presets.kimi_linear_cut(), (LLAMA_CPP, *TRANSFORMERS)),
    "kimi-linear-cut-mxfp4": Shape(presets.kimi_linear_cut(mxfp4=True), (LLAMA_CPP,)),
    "k31-cut": Shape(presets.k31_cut(), ()),
    "glm-cut": Shape(presets.glm_cut(), TRANSFORMERS, 4096, "Glm5NextForConditionalGeneration", 512),
    "smollm2": Shape(SMOLLM2, (LLAMA_CPP,)),
}


def measure_speed(shape: Shape, settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    """The contenders take turns in each round, so that a noisy machine treats them alike."""
    say("writing the weights")
    release = write_weights(shape.model, folder, copies=1 + (LLAMA_CPP in shape.peers))
    size = checkpoint_bytes(release)
    skipped = {peer: why for peer in shape.peers if (why := skip_reason(peer, settings))}
    length = settings.prompt_tokens or shape.prompt_tokens
    prompt = np.random.default_rng(0).integers(release.config.vocab_size, size=length).tolist()
    start, trials = functools.partial(_start, shape, folder, settings, length), {}
    if length > shape.transformers_step and not skipped.keys() & TRANSFORMERS:
        trials = _try_dtypes(start, prompt[: shape.transformers_step], say)
        faster = {max(trials, key=lambda name: trials[name][phase]) for phase in PHASES}
        skipped |= dict.fromkeys(trials.keys() - faster, "the slower dtype in both phases of a trial")

    with contextlib.ExitStack() as stack:
        workers = {}
        for name in (OURS, *(peer for peer in shape.peers if peer not in skipped)):
            say(f"loading {name}")
            workers[name] = stack.enter_context(start(name))
        last_logits = operator.methodcaller("last_logits", prompt[:_CHECKED_TOKENS])
        logits = {name: worker.call(last_logits) for name, worker in workers.items()}
        rounds: dict[str, list[dict[str, float]]] = {name: [] for name in workers}
        if _torch_device() == "cuda":  # there, the peers compile and tune kernels when they first meet a size
            for worker in workers.values():
                worker.call(contenders.speed, prompt, settings.decode_tokens)
        machine = []
        for number in range(settings.rounds):
            for name, worker in workers.items():
                say(f"round {number + 1} of {settings.rounds}: {name}")
                rounds[name].append(worker.call(contenders.speed, prompt, settings.decode_tokens))
            if not pk.backend_problem("native"):
                machine.append((limits.arithmetic_rate(), limits.memory_bandwidth()))
        results: dict[str, dict[str, Any]] = {}
        for name, worker in workers.items():
            medians = {phase: statistics.median(each[phase] for each in rounds[name]) for phase in PHASES}
            correlation = np.corrcoef(logits[OURS], logits[name])[0, 1].item()
            metadata = worker.call(operator.methodcaller("metadata"))
            results[name] = {**medians, "rounds": rounds[name], "logit_correlation": correlation, **metadata}

    report: dict[str, Any] = {"prompt_tokens": length, "checkpoint_bytes": size, "contenders": results}
    report |= {"trials": trials, "skipped": skipped}
    report["ratios"] = {name: _ratios(results[OURS], results[name]) for name in results if name != OURS}
    if machine:
        operations, bandwidth = map(max, zip(*machine, strict=True))
        context = length + settings.decode_tokens // 2
        best = {
            "prefill": operations * len(prompt) / work.prefill_operations(release, len(prompt)),
            "decode": bandwidth / work.decode_bytes(release, context),
        }
        report["limits"] = {"operations_per_second": operations, "bytes_per_second": bandwidth, **best}
        report["share_of_limits"] = _ratios(results[OURS], best)
        total_tokens = length + settings.decode_tokens + 1
        planned = hla_jax.plan(folder, "cpu:1", total_tokens, step_tokens=_step_tokens(length))
        report["planned_bytes"] = planned.memory.total
    return report


def _try_dtypes(start: Callable[[str], Any], prompt: list[int], say: Say) -> dict[str, Any]:
    """Tries one dtype at a time: on a long prompt, the slower would take most of the time and memory."""
    trials = {}
    for name in TRANSFORMERS:
        say(f"a trial of {name}")
        with start(name) as worker:
            worker.call(contenders.speed, prompt[:_CHECKED_TOKENS], 1)
            trials[name] = worker.call(contenders.speed, prompt, _TRIAL_STEPS)
    return trials


def _ratios(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, float]:
    return {phase: ours[phase] / theirs[phase] for phase in PHASES}


def skip_reason(peer: str, settings: Settings) -> str:
    if not settings.peers:
        return "--no-peers"
    extra = "bench" if peer == LLAMA_CPP else "reference"
    modules = ("llama_cpp", "gguf") if peer == LLAMA_CPP else ("torch", "transformers", "accelerate")
    installed = all(map(importlib.util.find_spec, modules))
    return "" if installed else f"not installed; it comes with the `{extra}` extra"


def _step_tokens(prompt_tokens: int) -> int:
    """Caps the step at the prompt's length, since warm-up runs the longest step."""
    return min(hla_jax.EngineConfig.step_tokens, prompt_tokens)


def _torch_device() -> str:
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def _start(shape: Shape, folder: Path, settings: Settings, length: int, name: str) -> Worker:
    log = folder / "workers.log"
    if name == OURS:
        return Worker(log, contenders.Ours, folder, settings.backend, _step_tokens(length))
    if name in TRANSFORMERS:
        options = shape.transformers_class, name.split()[1], shape.transformers_step, _torch_device()
        return Worker(log, contenders.Transformers, folder, *options)
    Worker(log, export_gguf, folder).close()
    return Worker(log, contenders.LlamaCpp, folder, length + settings.decode_tokens + 1)
