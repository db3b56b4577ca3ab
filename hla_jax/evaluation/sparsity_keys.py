"""Measures a setting on pass keys: whether they are found, how fast, and which tokens are selected."""

import random
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hla_jax.config import ModelConfig
from hla_jax.engine.requests import Prefill
from hla_jax.engine.tracing import TraceRequest
from hla_jax.evaluation import retrieval
from hla_jax.evaluation.journal import Row
from hla_jax.evaluation.needles import ANSWER_TOKENS, is_found, needle_prompt
from hla_jax.llm import LLM
from hla_jax.prompts.inputs import Tokens
from hla_jax.prompts.tokenizer import Tokenizer

_COMPARED_TOKENS = 32
Selected = dict[tuple[str, int], set[int]]  # keyed by hook point and position


class KeyPrompt(NamedTuple):
    ids: list[int]
    key: str


class Measurement(NamedTuple):
    row: Row
    selected: Selected


def key_prompts(tokenizer: Tokenizer, haystack: str, length: int, trials: int, seed: int) -> list[KeyPrompt]:
    """The keys' depths are spread evenly from the start to the end."""
    rng, hay, prompts = random.Random(int(seed)), tokenizer.encode(haystack), []
    for trial in range(trials):
        key, depth = retrieval.pass_key(rng), (trial + 0.5) / trials
        ids, _ = needle_prompt(tokenizer, hay, key, length, depth, rng.randrange(len(hay)))
        prompts.append(KeyPrompt(ids, key))
    return prompts


def measure_keys(llm: LLM, prompts: Sequence[KeyPrompt]) -> list[Measurement]:
    _measure(llm, prompts[0])  # so that no compilation is timed
    return [_measure(llm, prompt) for prompt in prompts]


def summarise_keys(setting: str, own: Sequence[Measurement], exact: Sequence[Measurement]) -> Row:
    """Returns a setting's figures, with each key's row under "prompts"."""
    rows = [
        ours.row | {"recall": _recall(ours.selected, reference.selected)}
        for ours, reference in zip(own, exact, strict=True)
    ]
    return {
        "setting": setting,
        "recall": statistics.fmean(row["recall"] for row in rows),
        "accuracy": statistics.fmean(row["score"] for row in rows),
        "prefill": statistics.median(row["prefill"] for row in rows),
        "decode": statistics.median(row["decode"] for row in rows),
        "prompts": rows,
    }


def _recall(selected: Selected, exact: Selected) -> float:
    return statistics.fmean(len(picks & selected[place]) / len(picks) for place, picks in exact.items())


def _measure(llm: LLM, prompt: KeyPrompt) -> Measurement:
    ids, key = prompt
    start = time.perf_counter()
    with llm.session().append(ids[: 1 - _COMPARED_TOKENS]) as session:
        prefill_seconds = time.perf_counter() - start
        selections = _Selections(ids, llm.model.config)
        llm.engine.run_from(session.state.cache, selections, keep=False)
        session.append(ids[1 - _COMPARED_TOKENS :])
        start = time.perf_counter()
        reply = session.generate(max_new_tokens=ANSWER_TOKENS, ignore_eos=True)
        decode_seconds = time.perf_counter() - start
    row = {
        "prompt_tokens": len(ids),
        "answer": [key],
        "output": reply.text,
        "score": float(is_found(key, reply.text)),
        "prefill": (len(ids) - _COMPARED_TOKENS) / prefill_seconds,
        "decode": ANSWER_TOKENS / decode_seconds,
    }
    return Measurement(row, selections.selected)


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
