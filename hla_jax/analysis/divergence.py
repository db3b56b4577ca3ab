"""How far a quantised checkpoint's predictions are from those of its source."""

import gc
import os
from typing import NamedTuple

import numpy as np

from hla_jax.analysis.verification import default_prompt
from hla_jax.checkpoint.bucket import bucket_path
from hla_jax.engine.options import EngineConfig
from hla_jax.errors import PromptError, require_integer
from hla_jax.llm import LLM
from hla_jax.loading import load

DEFAULT_TOKENS, MAX_TOKENS = 256, 8192
_PROSE = (
    "The harbour was built where the river meets the sea, and for two centuries it has sheltered fishing "
    "boats from the winter storms. Every morning the crews check their nets, read the forecast, and decide "
    "how far to sail. When the catch is good, the market opens early and buyers come from the towns inland. "
    "A tide is the rise and fall of the sea that the gravity of the Moon and the Sun causes. Most coasts "
    "have two high tides a day, about 12 hours and 25 minutes apart. To find the mean depth, add the "
    "measurements and divide by their number: for 4, 6 and 11 metres, that is 21 / 3 = 7 metres. "
    "In Python:\n\ndef mean(values):\n    if not values:\n        raise ValueError('no values')\n"
    "    return sum(values) / len(values)\n\n"
    '"Will you be back before dark?" the girl asked. Her father looked at the clouds for a long time before '
    "he answered. He said that it depended on the wind, and that she should not wait up for him."
)


class Divergence(NamedTuple):
    tokens: int
    kl: float
    """The mean KL divergence, in nats, from the source's next-token distribution to the quantised one's."""
    worst_kl: float
    top1_agreement: float
    """The share of positions at which both predict the same token."""


def divergence(
    source: str | os.PathLike[str],
    quantised: str | os.PathLike[str],
    text: str | None = None,
    tokens: int = DEFAULT_TOKENS,
    activations: str | None = None,
) -> Divergence:
    """Runs both models, one after the other and with streamed weights, on the first `tokens` of a text."""
    require_integer("tokens", tokens, 1, MAX_TOKENS)
    llm = _streamed(source, tokens, None)
    expected = llm.logits(ids := _ids(llm, text, min(tokens, llm.context_limit)))
    del llm
    gc.collect()
    actual = _streamed(quantised, tokens, activations).logits(ids)
    kl = [_kl(*rows) for rows in zip(expected, actual, strict=True)]
    agreement = np.mean(expected.argmax(axis=1) == actual.argmax(axis=1))
    return Divergence(len(ids), float(np.mean(kl)), max(kl), float(agreement))


def _streamed(source: str | os.PathLike[str], tokens: int, activations: str | None) -> LLM:
    engine = EngineConfig(max_sequences=1, device_tokens=tokens + 1)
    stream = not bucket_path(source)  # streaming needs a disk
    return load(source, "float32", engine=engine, stream=stream, activations=activations)


def _ids(llm: LLM, text: str | None, tokens: int) -> list[int]:
    if not llm.tokenizer and text is None:
        return default_prompt(llm, tokens, 0)
    if not llm.tokenizer:
        raise PromptError("the model has no tokenizer, so it cannot be compared on a text")
    if text is not None and not text.strip():
        raise PromptError("the text to compare on is empty")
    return (llm.tokenizer.start_ids + llm.tokenizer.encode((text or _PROSE)[: 64 * tokens]))[:tokens]


def _kl(expected: np.ndarray, actual: np.ndarray) -> float:
    p, q = (_log_softmax(logits.astype(np.float64)) for logits in (expected, actual))
    return float(np.exp(p) @ (p - q))


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
