"""Compares block-first selection and KV cache compression with exact selection."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

from hla_jax.checkpoint.source import DEMO
from hla_jax.errors import ConfigError
from hla_jax.evaluation.journal import Journal, Output, Row, digest
from hla_jax.evaluation.needles import ANSWER_TOKENS, haystack_text, require_grid
from hla_jax.evaluation.reports.sparsity import EXACT, PASS_KEY, SparsityReport
from hla_jax.evaluation.results import Evaluation, finished
from hla_jax.evaluation.ruler import task_names
from hla_jax.evaluation.ruler_tasks.prompts import PromptWriter
from hla_jax.evaluation.ruler_tasks.replies import scored_replies
from hla_jax.evaluation.sparsity_keys import key_prompts, measure_keys, summarise_keys
from hla_jax.evaluation.sparsity_settings import SettingsGrid
from hla_jax.llm import LLM
from hla_jax.loading import load

_DEFAULT_TASKS = "niah_multikey_2", "niah_multivalue", "niah_multiquery", "vt", "fwe"
_DEMO_TASKS = ("lookup_multiquery",)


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
    grid = SettingsGrid(block_tokens, top_k_blocks, block_outliers, cache_bits, cold_ranks, cache_dtype)
    settings = grid.named_settings(length)
    text = haystack_text(haystack, seed, encoding)

    models = _Models(lambda setting: load(source, dtype, backend, mesh, settings[setting]))
    llm = models.under(EXACT)
    if not llm.model.config.indexers:
        raise ConfigError(f"{source} has no sparse attention, so it has no selection to compare")
    if llm.model.mesh and llm.model.mesh.degrees.dp > 1:
        raise ConfigError(f"one sequence runs at a time, so {llm.mesh} would leave ranks idle; leave out dp")
    require_grid([length], [0], trials, seed, llm.context_limit - ANSWER_TOKENS)
    for options in settings.values():  # a setting that the model cannot take is refused before any runs
        options.for_backend(llm.model.backend).applied_to(llm.model.config)

    tokenizer = llm.engine.prompts.require_tokenizer("a pass key")
    keys, writer = key_prompts(tokenizer, text, length, trials, seed), PromptWriter(tokenizer, text, seed)
    if names is None:
        defaults = _DEMO_TASKS if source == DEMO else _DEFAULT_TASKS
        names = [name for name in defaults if writer.least_length(name) <= length]
    writer.require_room(names, length, "length")
    run = {"length": int(length), "trials": int(trials), "seed": int(seed), "haystack": digest(text)}
    journal = Journal(output, llm, {"kind": "sparsity", **run})
    del llm  # two models may not fit
    measure_exact = functools.cache(lambda: measure_keys(models.under(EXACT), keys))

    def compute(batch: list[tuple[str, str]]) -> list[Row]:
        ((setting, task),) = batch
        if task == PASS_KEY:
            exact = measure_exact()
            own = exact if setting == EXACT else measure_keys(models.under(setting), keys)
            return [summarise_keys(setting, own, exact)]
        prompts = (writer.prompt(task, int(length), trial) for trial in range(trials))
        return [{"prompts": [scored_replies(models.under(setting), [prompt])[0] for prompt in prompts]}]

    parts = list(itertools.product(settings, [PASS_KEY, *names]))
    with journal:
        results = journal.results({_journal_key(*part): part for part in parts}, compute, batch_size=1)
        journal.settings |= {"tasks": names}  # only in the summary, so that the folder takes further tasks
        return _finished(journal, dict(zip(parts, results, strict=True)))


def _journal_key(setting: str, task: str) -> str:
    """The pass keys have the setting's name alone, as in folders from before there were tasks."""
    return setting if task == PASS_KEY else f"{setting}: {task}"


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
