"""Times prefill and decode, against other engines and the machine's roofline."""

import contextlib
import dataclasses
import functools
import importlib.util
import operator
import shutil
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import hla_jax
import pallas_kernels as pk
from hla_jax.checkpoint.quantising import quantize
from hla_jax.errors import HlaError
from hla_jax.families import presets
from hla_jax.tools.bench import contenders
from hla_jax.tools.bench.gguf_export import export_gguf
from hla_jax.tools.bench.llama_bench import LlamaBench
from hla_jax.tools.bench.roofline import Roofline
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.weights import write_weights
from hla_jax.tools.bench.workers import Worker

OURS, OURS_IN_FLOAT32, LLAMA_CPP = "hla-jax", "hla-jax float32", "llama.cpp"
TRANSFORMERS = ("transformers float32", "transformers bfloat16")
PHASES = ("prefill", "decode")
_CHECKED_TOKENS, _TRIAL_STEPS = 32, 3


@dataclasses.dataclass(frozen=True)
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
    "qwen3.5-cut": Shape(presets.qwen35_cut(), (LLAMA_CPP,)),
    "k31-cut": Shape(presets.k31_cut(), (OURS_IN_FLOAT32,)),
    "glm-cut": Shape(presets.glm_cut(), TRANSFORMERS, 4096, "Glm5NextForConditionalGeneration", 512),
    "smollm2": Shape(SMOLLM2, (LLAMA_CPP,)),
}


def measure_speed(shape: Shape, settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    """The contenders take turns in each round, so that a noisy machine treats them alike."""
    say("writing the weights")
    folder, vocab_size = _write_checkpoint(shape, settings, folder)
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    skipped = {peer: why for peer in shape.peers if (why := skip_reason(peer, settings))}
    length = settings.prompt_tokens or shape.prompt_tokens
    prompt = np.random.default_rng(0).integers(vocab_size, size=length).tolist()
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
        programs = _llama_benches(shape, settings, folder, skipped)
        last_logits = operator.methodcaller("last_logits", prompt[:_CHECKED_TOKENS])
        logits = {name: worker.call(last_logits) for name, worker in workers.items()}
        steps = settings.decode_tokens
        turns = {
            name: functools.partial(each.call, contenders.speed, prompt, steps)
            for name, each in workers.items()
        }
        if _torch_device() == "cuda":  # there, the peers compile and tune kernels when they first meet a size
            for turn in turns.values():
                turn()
        for name, program in programs.items():
            turns[name] = functools.partial(program.speed, folder / contenders.GGUF_FILE, length, steps)
        roofline = None
        if not pk.backend_problem("native"):
            work = operator.methodcaller("work", length, length + steps // 2)
            operations, step_bytes = workers[OURS].call(work)
            roofline = Roofline(operations, step_bytes, length, settings.backend)
        results = _take_turns(turns, settings.rounds, roofline, say)
        for name, worker in workers.items():
            results[name]["logit_correlation"] = np.corrcoef(logits[OURS], logits[name])[0, 1].item()
            results[name] |= worker.call(operator.methodcaller("metadata"))
        for name, program in programs.items():
            results[name]["version"] = program.version

    report: dict[str, Any] = {"prompt_tokens": length, "checkpoint_bytes": size, "contenders": results}
    report |= {"trials": trials, "skipped": skipped}
    report["ratios"] = {name: _ratios(results[OURS], results[name]) for name in results if name != OURS}
    if roofline:
        report["limits"] = roofline.limits()
        report["share_of_limits"] = _ratios(results[OURS], report["limits"])
        options: dict[str, Any] = {"step_tokens": _step_tokens(length), "dtype": settings.dtype}
        report["planned_bytes"] = hla_jax.plan(folder, "cpu:1", length + steps + 1, **options).memory.total
    return report


def _write_checkpoint(shape: Shape, settings: Settings, folder: Path) -> tuple[Path, int]:
    """Returns the folder with the weights to time, and their vocabulary's size."""
    (written := folder / "weights").mkdir()
    release = write_weights(
        shape.model, written, copies=1 + bool(LLAMA_CPP in shape.peers or settings.quantize)
    )
    if not settings.quantize:
        return written, release.config.vocab_size
    quantize(written, folder / settings.quantize, settings.quantize, progress=False)
    shutil.rmtree(written)
    return folder / settings.quantize, release.config.vocab_size


def _llama_benches(
    shape: Shape, settings: Settings, folder: Path, skipped: dict[str, str]
) -> dict[str, LlamaBench]:
    """Returns the `llama-bench` programs that can run the model, and notes the others in `skipped`."""
    programs = {}
    for number, command in enumerate(settings.llama_bench, 1):
        name, program = f"llama-bench {number}", LlamaBench(command)
        try:
            if LLAMA_CPP not in shape.peers:
                raise HlaError("this shape has no GGUF form here")
            program.speed(_gguf_file(folder), 2, 1)
            programs[name] = program
        except HlaError as error:
            skipped[name] = str(error)
    return programs


def _take_turns(
    turns: Mapping[str, Callable[[], dict[str, float]]], count: int, roofline: Roofline | None, say: Say
) -> dict[str, dict[str, Any]]:
    """Returns each contender's rounds, and their medians."""
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in turns}
    for number in range(count):
        for name, turn in turns.items():
            say(f"round {number + 1} of {count}: {name}")
            rounds[name].append(turn())
            if roofline and name == OURS:
                roofline.measure()
    return {
        name: {**{phase: statistics.median(each[phase] for each in own) for phase in PHASES}, "rounds": own}
        for name, own in rounds.items()
    }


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
    if peer == OURS_IN_FLOAT32:
        return "" if settings.activations or settings.dtype == "bfloat16" else "no other arithmetic is chosen"
    if peer in TRANSFORMERS and (settings.quantize or settings.activations):
        return "on a CPU it has no arithmetic on quantised weights"
    if peer in TRANSFORMERS and settings.dtype not in ("auto", peer.split()[1]):
        return "another precision than --dtype"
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
    if name == OURS_IN_FLOAT32:
        settings = dataclasses.replace(settings, dtype="float32", activations=None)
    if name in (OURS, OURS_IN_FLOAT32):
        return Worker(log, contenders.Ours, folder, settings, _step_tokens(length))
    if name in TRANSFORMERS:
        options = shape.transformers_class, name.split()[1], shape.transformers_step, _torch_device()
        return Worker(log, contenders.Transformers, folder, *options)
    return Worker(log, contenders.LlamaCpp, _gguf_file(folder), length + settings.decode_tokens + 1)


def _gguf_file(folder: Path) -> Path:
    if not (file := folder / contenders.GGUF_FILE).exists():
        Worker(folder / "workers.log", export_gguf, folder).close()
    return file
