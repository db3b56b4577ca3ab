"""Perplexity on a text file."""

import math
import os

from hla_jax.errors import PromptError, require_integer
from hla_jax.evaluation.journal import Journal, Output, Row, digest
from hla_jax.evaluation.reports.perplexity import perplexity_of
from hla_jax.evaluation.results import Evaluation, finished
from hla_jax.files import expanded, read_encoded_text
from hla_jax.llm import LLM
from hla_jax.prompts.tokenizer import Tokenizer

DEFAULT_WINDOW, _BATCH_TOKENS = 2048, 8192


def read_prose(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    if not (text := read_encoded_text(expanded(path), encoding)).strip():
        raise PromptError(f"{path} has no text")
    return text


def perplexity(
    llm: LLM,
    path: str | os.PathLike[str],
    window: int | None = None,
    *,
    output: Output = None,
    encoding: str | None = None,
) -> Evaluation:
    """Measures perplexity on a text file. Each token but the first is predicted once, within its window.

    window: its length in tokens. By default 2,048, or the model's limit if that is lower.
    encoding: the file's, if it is not UTF-8.
    """
    window = min(DEFAULT_WINDOW, llm.context_limit) if window is None else window
    require_integer("window", window, 1, llm.context_limit)
    text, tokenizer = read_prose(path, encoding), llm.engine.prompts.require_tokenizer("perplexity")
    if len(ids := tokenizer.start_ids + tokenizer.encode(text)) < 2:
        raise PromptError(f"{path} has only one token, so there is nothing to predict")

    def compute(starts: list[int]) -> list[Row]:
        scores = llm.score([ids[at - 1 : at] for at in starts], [ids[at : at + window] for at in starts])
        return [
            {"start": at, "tokens": len(each), "log_likelihood": float(each.sum(dtype=float))}
            for at, each in zip(starts, scores, strict=True)
        ]

    settings = {"kind": "perplexity", "text": digest(text), "window": int(window)}
    with Journal(output, llm, settings) as journal:
        starts = {str(start): start for start in range(1, len(ids), window)}
        rows = journal.results(starts, compute, max(1, _BATCH_TOKENS // window))
        rows = [row | {"bytes": _size(tokenizer, ids[row["start"] : row["start"] + window])} for row in rows]
        loss, count = -math.fsum(row["log_likelihood"] for row in rows), len(ids) - 1
        size = len(text.encode()) - (0 if tokenizer.start_ids else _size(tokenizer, ids[:1]))
        bits = loss / max(size, 1) / math.log(2)
        metrics = {"perplexity": perplexity_of(loss / count), "bits_per_byte": bits, "tokens": count}
        return finished(journal, metrics, rows)


def _size(tokenizer: Tokenizer, ids: list[int]) -> int:
    return len(tokenizer.decode(ids).encode())
