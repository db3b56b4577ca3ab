"""Times LoRA on SmolLM2 beside `transformers` with PEFT, and measures a step's memory by its tokens."""

import importlib.util
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from flax import nnx

import hla_jax
from hla_jax.tools.bench.contenders import import_transformers
from hla_jax.tools.bench.peak_memory import peak_memory, release_freed_memory, reset_peak_memory
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.speed import OURS, SMOLLM2, skip_reason
from hla_jax.tools.bench.workers import Worker

PEER, CHECKPOINTING_PEER = "PEFT", "PEFT, checkpointing"
TOKENS, RANK, LEARNING_RATE = 2048, 8, 2e-4
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
LONGEST, SHORTEST = 65536, 16
_IDS = 90  # the work does not depend on them


def example(tokens: int) -> list[int]:
    return np.random.default_rng(0).integers(_IDS, size=tokens).tolist()


def our_steps(source: str, backend: str, tokens: int, steps: int) -> dict[str, Any]:
    jax.config.update("jax_enable_compilation_cache", False)  # the peak includes the compiler's memory
    llm, clock = hla_jax.load(source, "float32", backend, progress=False), [time.process_time()]
    run = hla_jax.finetune(
        llm,
        [example(tokens)],
        steps,
        LEARNING_RATE,
        RANK,
        lora_targets=TARGETS,
        sequence_length=tokens,
        progress=False,
        report=lambda _: clock.append(time.process_time()),
    )
    trained = sum(x.size for x in jax.tree.leaves(nnx.state(llm.model, nnx.LoRAParam)))
    return _summary(run.seconds, clock, run.losses, trained)


def their_steps(source: str, checkpointing: bool, tokens: int, steps: int) -> dict[str, Any]:
    torch, transformers = import_transformers()
    import peft

    torch.set_grad_enabled(True)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=TARGETS)
    ).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer, ids = (
        torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0),
        torch.tensor([example(tokens)]),
    )
    seconds, clock, losses = [], [time.process_time()], []
    for _ in range(steps):
        start = time.perf_counter()
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        clock.append(time.process_time())
    return _summary(seconds, clock, losses, sum(each.numel() for each in trained))


def _summary(seconds: list[float], clock: list[float], losses: list[float], trained: int) -> dict[str, Any]:
    return {
        "first_seconds": seconds[0],
        "seconds": statistics.median(seconds[1:]),
        "cpu_seconds": float(np.median(np.diff(clock)[1:])),
        "rounds": seconds[1:],
        "peak_bytes": peak_memory(),
        "trained": trained,
        "losses": losses,
    }


def measure_lora(settings: Settings, folder: Path, say: Say, source: str = SMOLLM2) -> dict[str, Any]:
    """Each contender takes one step to warm up, and then one for each round."""
    tokens = settings.prompt_tokens or TOKENS
    missing = "" if importlib.util.find_spec("peft") else "not installed; it comes with the `reference` extra"
    why = skip_reason(PEER, settings) or missing
    contenders: dict[str, Any] = {OURS: (our_steps, source, settings.backend)}
    peers = {PEER: (their_steps, source, False), CHECKPOINTING_PEER: (their_steps, source, True)}
    results = {}
    for name, call in (contenders if why else contenders | peers).items():
        say(f"{settings.rounds + 1} steps of {name}")
        with Worker(folder / "workers.log", *call, tokens, settings.rounds + 1) as worker:
            results[name] = worker.call(dict)
    return {"tokens": tokens, "rank": RANK, "contenders": results, "skipped": {PEER: why} if why else {}}


def demo_step(backend: str, tokens: int) -> dict[str, Any]:
    """Trains all of the demo's weights for two steps, and measures the second, which compiles nothing."""
    resident: list[int] = []

    def between_steps(run: Any) -> None:
        if len(run.losses) == 1:
            release_freed_memory()
            reset_peak_memory()
            resident.append(psutil.Process().memory_info().rss)

    llm = hla_jax.load("demo", "float32", backend, progress=False)
    options: dict[str, Any] = {"sequence_length": tokens, "progress": False, "report": between_steps}
    run = hla_jax.finetune(llm, [example(tokens)], 2, **options)
    peak = peak_memory()
    return {"tokens": tokens, "seconds": run.seconds[1], "peak_bytes": peak, "step_bytes": peak - resident[0]}


def measure_backward(settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    longest, steps = settings.prompt_tokens or LONGEST, []
    for tokens in sorted({max(longest // part, min(longest, SHORTEST)) for part in (16, 4, 1)}):
        say(f"{tokens:,} tokens")
        with Worker(folder / "workers.log", demo_step, settings.backend, tokens) as worker:
            steps.append(worker.call(dict))
    return {"steps": steps}
