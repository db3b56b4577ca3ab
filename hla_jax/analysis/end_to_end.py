"""Compares the whole model's logits and greedy decoding with a reference's recording."""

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
    logit: float  # logits this close count as a tie


FLOAT32, BFLOAT16 = Limits(2e-4, 1e-4, 0.01, 1e-2), Limits(0.1, 5e-2, 0.1, 0.5)


def check_end_to_end(llm: LLM, recording: Recording, limits: Limits) -> Iterator[Check]:
    arrays, prompt = recording.arrays, (recording.prompt, recording.images)
    if (expected := arrays.get("logits")) is not None:
        actual = llm.logits(*prompt)
        kl, gaps = divergences(actual, expected), _gaps(expected, actual.argmax(axis=1))
        yield Check(
            END_TO_END, "mean KL", float(kl.mean()), limits.divergence, note=f"at most {kl.max():.1e}"
        )
        note = f"the same at {np.mean(gaps == 0):.1%} of positions"
        yield Check(END_TO_END, "top-1", float(np.mean(gaps > limits.logit)), limits.disagreement, note=note)
    if (greedy := arrays.get("greedy_ids")) is None or not greedy.size:
        return
    logits, vocab_size = arrays.get("greedy_logits"), llm.model.config.vocab_size
    if greedy.ndim != 1 or (logits is not None and logits.shape != (len(greedy), vocab_size)):
        raise ConfigError(
            f"in {recording.name}, greedy_logits must have a row of logits for each of greedy_ids"
        )
    reply = llm.generate(*prompt, max_new_tokens=len(greedy), ignore_eos=True, logprobs=True)
    pairs = enumerate(zip(reply.tokens, greedy, strict=False))
    same = next((at for at, (a, b) in pairs if a != b), len(reply.tokens))
    note, gap = f"{same} of {len(greedy)} tokens the same", 0.0
    if same < len(reply.tokens):
        gap = np.inf if logits is None else float(_gaps(logits, np.array(reply.tokens))[same])
        if llm.tokenizer and max(*reply.tokens, *greedy) < llm.tokenizer.vocab_size:
            note += f": {llm.tokenizer.decode(reply.tokens)!a}, not {llm.tokenizer.decode(greedy)!a}"
    yield Check(END_TO_END, "greedy text", gap, limits.logit, note=note)
    if logits is not None and reply.logprobs and same:
        logprobs = log_softmax(logits[:same])[np.arange(same), greedy[:same]]
        error = np.abs(logprobs - reply.logprobs[:same]).max()
        yield Check(END_TO_END, "decoding's log-probabilities", float(error), limits.logit)


def _gaps(logits: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Returns how far each token's logit is below the largest of its row."""
    return logits[: len(tokens)].max(axis=1) - logits[np.arange(len(tokens)), tokens]
