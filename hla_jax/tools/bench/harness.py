"""Times lm-evaluation-harness on SmolLM2, with hla-jax and with `transformers`."""

import contextlib
import importlib.util
import json
import operator
import random
import statistics
import time
from pathlib import Path
from typing import Any

import hla_jax
from hla_jax.evaluation.filler import filler
from hla_jax.tools.bench.contenders import import_transformers
from hla_jax.tools.bench.settings import Say, Settings
from hla_jax.tools.bench.speed import OURS, SMOLLM2, skip_reason
from hla_jax.tools.bench.workers import Worker

PEER, QUESTIONS, PEER_BATCH = "transformers", 48, 16
TASKS = "choice", "rolling", "generation"


def write_tasks(folder: Path, questions: int = QUESTIONS) -> None:
    """Writes one task of generated rows for each request type. JSON is valid YAML."""
    rng, rows = random.Random(0), []
    for _ in range(questions):
        numbers, right = rng.sample(range(10, 100), 4), rng.randrange(4)
        story = filler(rng, rng.randint(40, 240))
        story += f".\nAnna has {numbers[right]} apples. Ben has {numbers[right - 1]}.\nAnna has"
        choices = [f"{number} apples" for number in numbers]
        rows.append({"text": story, "choices": choices, "label": right, "number": str(numbers[right])})
    (data := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    kinds: dict[str, dict[str, Any]] = {
        "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
        "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
        "generation": {
            "output_type": "generate_until",
            "doc_to_target": " {{number}}",
            "generation_kwargs": {"until": [" apples", "."], "max_gen_toks": 12, "do_sample": False},
        },
    }
    for task, own in kinds.items():
        where = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
        shared = {"task": task, "dataset_path": "json", "dataset_kwargs": where, "test_split": "test"}
        (folder / f"{task}.yaml").write_text(json.dumps(shared | {"doc_to_text": "text"} | own))


def our_model(backend: str, prefix_cache: bool = True) -> hla_jax.LLM:
    engine = hla_jax.EngineConfig(prefix_cache=prefix_cache)
    return hla_jax.load(SMOLLM2, "float32", backend, engine=engine, progress=False)


def their_model() -> Any:
    import_transformers()
    from lm_eval.models.huggingface import HFLM

    return HFLM(SMOLLM2, dtype="float32", device="cpu", batch_size=PEER_BATCH)


def run_task(model: Any, folder: Path, task: str, shots: int = 0) -> dict[str, Any]:
    """Returns the harness's `metrics`, the model's `responses` in order, and the total `seconds`."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    if isinstance(model, hla_jax.LLM):
        model.clear_prefixes()  # no round may gain from an earlier one
        model = hla_jax.evaluation.harness_model(model)
    start, manager = time.perf_counter(), TaskManager(include_path=str(folder), include_defaults=False)
    output = lm_eval.simple_evaluate(
        model, tasks=[task], num_fewshot=shots, task_manager=manager, bootstrap_iters=0
    )
    metrics = {
        name.removesuffix(",none"): x
        for name, x in output["results"][task].items()
        if "," in name and "stderr" not in name
    }
    responses = [each for sample in output["samples"][task] for each in sample["filtered_resps"]]
    return {"seconds": time.perf_counter() - start, "metrics": metrics, "responses": responses}


def largest_difference(ours: list[Any], theirs: list[Any]) -> float:
    """Returns the largest difference in log-likelihood, or for texts the share that differ."""
    if isinstance(ours[0], str):
        return sum(map(operator.ne, ours, theirs)) / len(ours)
    first = operator.itemgetter(0) if isinstance(ours[0], list | tuple) else float
    return max(abs(first(a) - first(b)) for a, b in zip(ours, theirs, strict=True))


def measure_harness(settings: Settings, folder: Path, say: Say) -> dict[str, Any]:
    backend, rounds = settings.backend, settings.rounds
    if not importlib.util.find_spec("lm_eval"):
        return {"tasks": {}, "skipped": dict.fromkeys((OURS, PEER), "it needs the `eval` extra")}
    write_tasks(folder)
    builders: dict[str, Any] = {OURS: (our_model, backend), PEER: (their_model,)}
    skipped = {PEER: why} if (why := skip_reason(PEER, settings)) else {}
    tasks: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(Worker(folder / "workers.log", *builder))
            for name, builder in builders.items()
            if name not in skipped
        }
        for task in TASKS:
            runs: dict[str, list[Any]] = {name: [] for name in workers}
            for number in range(rounds + 1):
                for name, worker in workers.items():
                    say(f"{task}, {f'round {number} of {rounds}' if number else 'warming up'}: {name}")
                    runs[name].append(worker.call(run_task, folder, task))
            tasks[task] = {
                name: {
                    "first_seconds": own[0]["seconds"],
                    "seconds": statistics.median(run["seconds"] for run in own[1:]),
                    "metrics": own[-1]["metrics"],
                    "difference": largest_difference(runs[OURS][-1]["responses"], own[-1]["responses"]),
                }
                for name, own in runs.items()
            }
    return {"tasks": tasks, "skipped": skipped}
