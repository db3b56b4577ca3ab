"""Holds the whole model, running freely, against a recording."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hla_jax.analysis.measures import divergences, log_softmax
from hla_jax.analysis.recording import Recording
from hla_jax.analysis.verdict import END_TO_END, Check
from hla_jax.errors import ConfigError
from hla_jax.llm import LLM


class Limits(NamedTuple):
    layer: float
    divergence: float
    disagreement: float
    logit: float
    """Logits this close are a tie."""


FLOAT32, BFLOAT16 = Limits(2e-4, 1e-4, 0.01, 1e-2), Limits(0.1, 5e-2, 0.1, 0.5)


def check_end_to_end(llm: LLM, recording: Recording, limits: Limits) -> Iterator[Check]:
    arrays, prompt = recording.arrays, (recording.prompt, recording.images)
    if (expected := arrays.get("logits")) is not None:
        actual = llm.logits(*prompt)
        each, gaps = divergences(actual, expected), _gaps(expected, actual.argmax(axis=1))
        yield Check(
            END_TO_END, "mean KL", float(each.mean()), limits.divergence, note=f"at most {each.max():.1e}"
        )
        agreement = f"the same at {np.mean(gaps == 0):.1%} of positions"
        yield Check(
            END_TO_END, "top-1", float(np.mean(gaps > limits.logit)), limits.disagreement, note=agreement
        )
    if (greedy := arrays.get("greedy_ids")) is None or not greedy.size:
        return
    logits = arrays.get("greedy_logits")
    if greedy.ndim != 1 or (
        logits is not None and logits.shape != (len(greedy), llm.model.config.vocab_size)
    ):
        raise ConfigError(
            f"in {recording.name}, greedy_logits must have a row of logits for each of greedy_ids"
        )
    made = llm.generate(*prompt, max_new_tokens=len(greedy), ignore_eos=True, logprobs=True)
    same = next(
        (at for at, (a, b) in enumerate(zip(made.tokens, greedy, strict=False)) if a != b), len(made.tokens)
    )
    note, gap = f"{same} of {len(greedy)} tokens the same", 0.0
    if same < len(made.tokens):
        gap = np.inf if logits is None else float(_gaps(logits, np.array(made.tokens))[same])
        if llm.tokenizer and max(*made.tokens, *greedy) < llm.tokenizer.vocab_size:
            note += f": {llm.tokenizer.decode(made.tokens)!a}, not {llm.tokenizer.decode(greedy)!a}"
    yield Check(END_TO_END, "greedy text", gap, limits.logit, note=note)
    if logits is not None and made.logprobs and same:
        error = np.abs(
            log_softmax(logits[:same])[np.arange(same), greedy[:same]] - made.logprobs[:same]
        ).max()
        yield Check(END_TO_END, "decoding's log-probabilities", float(error), limits.logit)


def _gaps(logits: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """How far each token lies below its row's best."""
    return logits[: len(tokens)].max(axis=1) - logits[np.arange(len(tokens)), tokens]
