"""Times a second question on a document, and a few-shot task, with prefix caching on and off."""

import importlib.util
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hla_jax
from hla_jax.evaluation import retrieval
from hla_jax.evaluation.filler import filler
from hla_jax.tools.bench import harness
from hla_jax.tools.bench.settings import Say, Settings

SETTINGS = {"prefixes on": True, "prefixes off": False}
SHOTS, QUESTIONS = 5, 12
_DOCUMENT_TOKENS, _FIRST_QUESTION = 2**16, "\nWhat does this text say?"


def measure_prefixes(settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    backend, tokens, rounds = settings.backend, settings.prompt_tokens or _DOCUMENT_TOKENS, settings.rounds
    say("a second question")
    report = {f"second question on {tokens:,} tokens": _second_question(backend, tokens, rounds)}
    if not importlib.util.find_spec("lm_eval"):
        return {"tasks": report, "skipped": {"the few-shot task": "it needs the `eval` extra"}}
    say("a few-shot task")
    harness.write_tasks(folder, QUESTIONS)
    report[f"{SHOTS}-shot multiple choice"] = _compare(
        lambda prefix_cache: harness.our_model(backend, prefix_cache),
        lambda llm: harness.run_task(llm, folder, "choice", SHOTS),
        rounds,
    )
    return {"tasks": report, "skipped": {}}


def _second_question(backend: str, tokens: int, rounds: int) -> dict[str, Any]:
    needle = f" {retrieval.NEEDLE.format(retrieval.pass_key(rng := random.Random(0)))} "
    document = filler(rng, tokens // 2) + needle + filler(rng, tokens // 2 - len(needle))
    second = f"{document}\n{retrieval.QUESTION} {retrieval.ANSWER_START}"

    def ask(llm: hla_jax.LLM) -> dict[str, Any]:
        llm.clear_prefixes()
        llm.generate(document + _FIRST_QUESTION, max_new_tokens=1)
        start, stream = time.perf_counter(), llm.stream(second, max_new_tokens=7, ignore_eos=True)
        first, seconds = next(stream), time.perf_counter() - start
        return {"seconds": seconds, "responses": [first + "".join(stream)]}

    def load(prefix_cache: bool) -> hla_jax.LLM:
        return hla_jax.load("demo", backend=backend, engine=hla_jax.EngineConfig(prefix_cache=prefix_cache))

    return _compare(load, ask, rounds)


def _compare(
    load: Callable[[bool], hla_jax.LLM], run: Callable[[hla_jax.LLM], dict[str, Any]], rounds: int
) -> dict[str, Any]:
    """The first round compiles, and is not timed."""
    models = {name: load(prefix_cache) for name, prefix_cache in SETTINGS.items()}
    runs = [{name: run(llm) for name, llm in models.items()} for _ in range(rounds + 1)]
    seconds = {name: statistics.median(each[name]["seconds"] for each in runs[1:]) for name in models}
    on, off = SETTINGS
    return {
        "seconds": seconds,
        "ratio": seconds[off] / seconds[on],
        "difference": harness.largest_difference(*(runs[-1][name]["responses"] for name in models)),
        "prefix_hits": models[on].stats.prefix_hits,
    }
