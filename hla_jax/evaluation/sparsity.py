"""Compares block-first selection and KV cache compression with exact selection."""

import dataclasses
import os
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hla_jax.config import ModelConfig
from hla_jax.engine.options import EngineConfig
from hla_jax.engine.requests import Prefill
from hla_jax.engine.tracing import TraceRequest
from hla_jax.errors import ConfigError, brief, require_integer
from hla_jax.evaluation import retrieval
from hla_jax.evaluation.journal import Journal, Output, Row, digest
from hla_jax.evaluation.needles import ANSWER_TOKENS, haystack_text, is_found, needle_prompt, require_grid
from hla_jax.evaluation.results import Evaluation, finished
from hla_jax.llm import LLM
from hla_jax.loading import load
from hla_jax.prompts.inputs import Tokens

EXACT = "exact"
_COMPARED_TOKENS, _DEFAULT_BLOCK = 32, 64
Selected = dict[tuple[int, str, int], set[int]]  # keyed by trial, hook point and position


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
) -> Evaluation:
    """Loads the model under each setting in turn, and hides `trials` pass keys at depths from 0 to 1.

    Block-first selection and block attention are tried with every pair of `block_tokens` and
    `top_k_blocks`. Each of `cache_bits` and `cold_ranks` is tried with exact selection, the first in
    the form `cache_dtype`.
    A setting's recall is the share of exact selection's picks that it keeps, for the prompt's last 32 tokens.
    """
    require_grid([length], [0], trials, seed, 2**30)
    settings = dict(_settings(length, cache_dtype, block_tokens, top_k_blocks, cache_bits, cold_ranks))
    llm = load(source, dtype, backend, mesh, settings[EXACT])
    if not llm.model.config.indexers:
        raise ConfigError(f"{source} has no sparse attention, so it has no selection to compare")
    if llm.model.mesh and llm.model.mesh.degrees.dp > 1:
        raise ConfigError(f"one sequence runs at a time, so {llm.mesh} would leave ranks idle; leave out dp")
    require_grid([length], [0], trials, seed, llm.context_limit - ANSWER_TOKENS)
    for options in settings.values():
        options.for_backend(llm.model.backend).applied_to(llm.model.config)
    text = haystack_text(haystack, seed)
    prompts = _prompts(llm, text, length, trials, seed)
    run = {"length": int(length), "trials": int(trials), "seed": int(seed), "haystack": digest(text)}
    with Journal(output, llm, {"kind": "sparsity", **run}) as journal:
        exact_figures, exact = _measure(llm, prompts)
        del llm  # two models may not fit

        def compute(names: list[str]) -> list[Row]:
            (name,) = names
            figures, selected = exact_figures, exact
            if name != EXACT:
                figures, selected = _measure(load(source, dtype, backend, mesh, settings[name]), prompts)
            recall = statistics.fmean(len(ids & selected[at]) / len(ids) for at, ids in exact.items())
            return [{"setting": name, "recall": recall, **figures}]

        rows = journal.results({name: name for name in settings}, compute, 1)
        return finished(journal, {"exact accuracy": rows[0]["accuracy"], "keys": int(trials)}, rows)


def _settings(
    length: int, cache_dtype: str | None, *choices: Sequence[int]
) -> Iterator[tuple[str, EngineConfig]]:
    for values in choices:
        if isinstance(values, str) or not hasattr(values, "__len__") or len(values) > 100:
            raise ConfigError(f"each choice of settings must be a list of up to 100, not {brief(values)}")
    block_tokens, top_k_blocks, cache_bits, cold_ranks = choices
    for size in block_tokens:
        require_integer("block_tokens", size, 1, 2**16)
    if cache_dtype is not None and not len(cache_bits):
        raise ConfigError("cache_dtype has no effect without cache_bits")
    room = length + 4 * max([_DEFAULT_BLOCK, *block_tokens])
    exact = EngineConfig(max_sequences=1, device_tokens=room, prefix_cache=False)
    yield EXACT, exact
    for kind, whole in ("block-first", False), ("block attention", True):
        for size in block_tokens:
            for kept in top_k_blocks:
                blocks = {"top_k_blocks": kept, "block_tokens": size, "block_attention": whole}
                yield f"{kind}, {kept} of {size}", dataclasses.replace(exact, **blocks)  # type: ignore[arg-type]
    for bits in cache_bits:
        options = dataclasses.replace(exact, cache_bits=bits, cache_dtype=cache_dtype)
        yield f"{bits}-bit cache" + f", {cache_dtype}" * bool(cache_dtype), options
    for rank in cold_ranks:
        tiers = {"device_tokens": length // 10, "host_tokens": room, "cold_rank": rank}
        yield f"cold pages of rank {rank}", dataclasses.replace(exact, **tiers)  # type: ignore[arg-type]


def _prompts(llm: LLM, text: str, length: int, trials: int, seed: int) -> list[tuple[list[int], str]]:
    tokenizer, rng, prompts = llm.engine.prompts.require_tokenizer("a pass key"), random.Random(int(seed)), []
    hay = tokenizer.encode(text)
    for trial in range(trials):
        key, depth = retrieval.pass_key(rng), (trial + 0.5) / trials
        prompts.append((needle_prompt(tokenizer, hay, key, length, depth, rng.randrange(len(hay)))[0], key))
    return prompts


def _measure(llm: LLM, prompts: list[tuple[list[int], str]]) -> tuple[Row, Selected]:
    """Measures accuracy, speed and selections. The first prompt runs twice, so no compilation is timed."""
    selected: Selected = {}
    found, prefills, steps = {}, {}, {}
    for trial in (0, *range(len(prompts))):
        (ids, key), start = prompts[trial], time.perf_counter()
        session = llm.session().append(ids[: 1 - _COMPARED_TOKENS])
        prefills[trial] = (len(ids) - _COMPARED_TOKENS) / (time.perf_counter() - start)
        request = _Selections(ids, llm.model.config)
        llm.engine.run_from(session.state.cache, request, keep=False)
        selected |= {(trial, *at): picks for at, picks in request.selected.items()}
        session.append(ids[1 - _COMPARED_TOKENS :])
        start, reply = time.perf_counter(), session.generate(max_new_tokens=ANSWER_TOKENS, ignore_eos=True)
        steps[trial] = ANSWER_TOKENS / (time.perf_counter() - start)
        found[trial] = is_found(key, reply.text)
        session.close()
    speeds = {"prefill": statistics.median(prefills.values()), "decode": statistics.median(steps.values())}
    return {"accuracy": statistics.fmean(found.values()), **speeds}, selected


class _Selections(TraceRequest):
    """Records the last tokens' selections only: a whole trace of a long prompt would not fit."""

    recorded, needs_logits = frozenset(["index_ids"]), False
    first_wanted, receive = Prefill.first_wanted, Prefill.receive

    def __init__(self, ids: list[int], config: ModelConfig) -> None:
        super().__init__(Tokens([]), config)
        self.tokens = ids
        self.selected: dict[tuple[str, int], set[int]] = {}

    def record(self, point: str, values: np.ndarray, start: int) -> None:
        for position, picks in enumerate(values, start):
            if position >= len(self.tokens) - _COMPARED_TOKENS:
                self.selected[point, position] = set(picks.tolist()) - {-1}
