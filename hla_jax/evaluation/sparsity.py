"""Compares block-first selection and KV cache compression with exact selection."""

import functools
import os
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hla_jax.checkpoint.source import DEMO
from hla_jax.config import ModelConfig
from hla_jax.engine.requests import Prefill
from hla_jax.engine.tracing import TraceRequest
from hla_jax.errors import ConfigError
from hla_jax.evaluation import retrieval
from hla_jax.evaluation.journal import Journal, Output, Row, digest
from hla_jax.evaluation.needles import ANSWER_TOKENS, haystack_text, is_found, needle_prompt, require_grid
from hla_jax.evaluation.reports.sparsity import EXACT, PASS_KEY, SparsityReport
from hla_jax.evaluation.results import Evaluation, finished
from hla_jax.evaluation.ruler import task_names
from hla_jax.evaluation.ruler_prompts import PromptWriter, scored_replies
from hla_jax.evaluation.sparsity_settings import named_settings
from hla_jax.llm import LLM
from hla_jax.loading import load
from hla_jax.prompts.inputs import Tokens

TASKS, DEMO_TASKS = (
    ("niah_multikey_2", "niah_multivalue", "niah_multiquery", "vt", "fwe"),
    ("lookup_multiquery",),
)
_COMPARED_TOKENS = 32
Selected = dict[tuple[str, int], set[int]]  # keyed by hook point and position


def sparsity(
    source: str | os.PathLike[str],
    length: int = 16384,
    trials: int = 10,
    *,
    block_tokens: Sequence[int] = (32, 64, 128),
    top_k_blocks: Sequence[int] = (4, 16),
    cache_bits: Sequence[int] = (8,),
    cold_ranks: Sequence[int] = (16, 24),
    haystack: str | os.PathLike[str] | None = None,
    seed: int = 0,
    dtype: Any = "auto",
    backend: str = "auto",
    mesh: Any = None,
    output: Output = None,
    cache_dtype: str | None = None,
    tasks: str | Sequence[str] | None = None,
    block_outliers: Sequence[int] = (),
    encoding: str | None = None,
) -> Evaluation:
    """Loads the model under each setting in turn, and gives it `trials` pass keys and prompts of each task.

    Block-first selection and block attention are tried with every pair of `block_tokens` and
    `top_k_blocks`, and the first also with each of `block_outliers` that divides the block. Each of
    `cache_bits` and `cold_ranks` is tried with exact selection, the first in the form `cache_dtype`.
    A setting's recall is the share of exact selection's picks that it keeps, for the last 32 tokens of the
    pass keys' prompts. Its accuracy is the share of those keys that it finds.

    tasks: those of `ruler`. By default, one of each kind that fits `length`; for "demo", its lookups.
    """
    require_grid([length], [0], trials, seed, 2**30)
    names = None if tasks is None else task_names(tasks)
    choices = block_tokens, top_k_blocks, block_outliers, cache_bits, cold_ranks
    settings = dict(named_settings(length, cache_dtype, *choices))
    text = haystack_text(haystack, seed, encoding)
    models = _Models(lambda name: load(source, dtype, backend, mesh, settings[name]))
    llm = models.under(EXACT)
    if not llm.model.config.indexers:
        raise ConfigError(f"{source} has no sparse attention, so it has no selection to compare")
    if llm.model.mesh and llm.model.mesh.degrees.dp > 1:
        raise ConfigError(f"one sequence runs at a time, so {llm.mesh} would leave ranks idle; leave out dp")
    require_grid([length], [0], trials, seed, llm.context_limit - ANSWER_TOKENS)
    for options in settings.values():
        options.for_backend(llm.model.backend).applied_to(llm.model.config)
    keys = _prompts(llm, text, length, trials, seed)
    writer = PromptWriter(llm.engine.prompts.require_tokenizer("a generated task"), text, seed)
    if names is None:
        names = [x for x in (DEMO_TASKS if source == DEMO else TASKS) if writer.least_length(x) <= length]
    writer.require_room(names, length, "length")
    run = {"length": int(length), "trials": int(trials), "seed": int(seed), "haystack": digest(text)}
    journal = Journal(output, llm, {"kind": "sparsity", **run})
    del llm  # two models may not fit
    exact = functools.cache(lambda: _measure(models.under(EXACT), keys))

    def compute(parts: list[tuple[str, str]]) -> list[Row]:
        ((setting, task),) = parts
        if task == PASS_KEY:
            due = exact()
            return [
                _key_summary(setting, due, due if setting == EXACT else _measure(models.under(setting), keys))
            ]
        prompts = (writer.prompt(task, int(length), trial) for trial in range(trials))
        return [{"prompts": [scored_replies(models.under(setting), [each])[0] for each in prompts]}]

    # The tasks are no setting of the folder, so that it takes further ones.
    parts = {
        s if task == PASS_KEY else f"{s}: {task}": (s, task) for s in settings for task in (PASS_KEY, *names)
    }
    with journal:
        results = dict(zip(parts.values(), journal.results(parts, compute, 1), strict=True))
        journal.settings |= {"tasks": names}
        return _finished(journal, results)


def _finished(journal: Journal, results: dict[tuple[str, str], Row]) -> Evaluation:
    details = [
        {"setting": setting, "task": task, "trial": trial, **row}
        for (setting, task), result in results.items()
        for trial, row in enumerate(result.get("prompts", ()))
    ]
    names = "setting", "recall", "accuracy", "prefill", "decode"
    rows = [{name: row[name] for name in names} for (_, task), row in results.items() if task == PASS_KEY]
    report = SparsityReport({}, rows, journal.settings, details)
    figures = {name: estimate.value for name, estimate in report.estimates().items()}
    metrics = {"exact accuracy": rows[0]["accuracy"], "keys": journal.settings["trials"]} | figures
    return finished(journal, metrics, [row | report.columns(row["setting"]) for row in rows], details)


class _Models:
    """Keeps the model of one setting at a time."""

    def __init__(self, load_under: Callable[[str], LLM]) -> None:
        self._load_under, self._loaded = load_under, dict[str, LLM]()

    def under(self, setting: str) -> LLM:
        if setting not in self._loaded:
            self._loaded.clear()
            self._loaded[setting] = self._load_under(setting)
        return self._loaded[setting]


def _prompts(llm: LLM, text: str, length: int, trials: int, seed: int) -> list[tuple[list[int], str]]:
    tokenizer, rng, prompts = llm.engine.prompts.require_tokenizer("a pass key"), random.Random(int(seed)), []
    hay = tokenizer.encode(text)
    for trial in range(trials):
        key, depth = retrieval.pass_key(rng), (trial + 0.5) / trials
        prompts.append((needle_prompt(tokenizer, hay, key, length, depth, rng.randrange(len(hay)))[0], key))
    return prompts


def _measure(llm: LLM, prompts: list[tuple[list[int], str]]) -> list[tuple[Row, Selected]]:
    """Gives each key's result and selections. The first prompt runs twice, so no compilation is timed."""
    results = []
    for ids, key in (prompts[0], *prompts):
        start = time.perf_counter()
        with llm.session().append(ids[: 1 - _COMPARED_TOKENS]) as session:
            prefill = (len(ids) - _COMPARED_TOKENS) / (time.perf_counter() - start)
            request = _Selections(ids, llm.model.config)
            llm.engine.run_from(session.state.cache, request, keep=False)
            session.append(ids[1 - _COMPARED_TOKENS :])
            start, reply = (
                time.perf_counter(),
                session.generate(max_new_tokens=ANSWER_TOKENS, ignore_eos=True),
            )
            decode = ANSWER_TOKENS / (time.perf_counter() - start)
        row = {"prompt_tokens": len(ids), "answer": [key], "output": reply.text}
        figures = {"score": float(is_found(key, reply.text)), "prefill": prefill, "decode": decode}
        results.append((row | figures, request.selected))
    return results[1:]


def _key_summary(setting: str, exact: list[tuple[Row, Selected]], own: list[tuple[Row, Selected]]) -> Row:
    rows = [
        row | {"recall": statistics.fmean(len(ids & picked[at]) / len(ids) for at, ids in due.items())}
        for (_, due), (row, picked) in zip(exact, own, strict=True)
    ]
    recall, accuracy = (statistics.fmean(row[name] for row in rows) for name in ("recall", "score"))
    speeds = {name: statistics.median(row[name] for row in rows) for name in ("prefill", "decode")}
    return {"setting": setting, "recall": recall, "accuracy": accuracy, **speeds, "prompts": rows}


class _Selections(TraceRequest):
    """Records the last tokens' selections only: a whole trace of a long prompt would not fit."""

    recorded, needs_logits = frozenset(["index_ids"]), False
    first_wanted, receive = Prefill.first_wanted, Prefill.receive

    def __init__(self, ids: list[int], config: ModelConfig) -> None:
        super().__init__(Tokens([]), config)
        self.tokens = ids
        self.selected: Selected = {}

    def record(self, point: str, values: np.ndarray, start: int) -> None:
        for position, picks in enumerate(values, start):
            if position >= len(self.tokens) - _COMPARED_TOKENS:
                self.selected[point, position] = set(picks.tolist()) - {-1}
