"""Reads a run of perplexity, whose rows are windows of a text."""

import math
from collections.abc import Iterator

from hla_jax.display import Block
from hla_jax.evaluation.estimates import Estimate, Scores
from hla_jax.evaluation.reports.report import Report

_FEW_WINDOWS = 10


def perplexity_of(loss: float) -> float:
    """An end of an interval may be any number, but no loss is below 0."""
    return math.exp(max(loss, 0)) if loss < 700 else math.inf


def _at_least_zero(bits: float) -> float:
    return max(bits, 0.0)


class PerplexityReport(Report):
    identity = "start", "tokens"
    shared_settings = "text", "window"

    def estimates(self) -> dict[str, Estimate]:
        tokens = [row["tokens"] for row in self.rows]
        # Older folders have no bytes, which are then taken to be spread as the tokens are.
        sizes = [max(row["bytes" if "bytes" in row else "tokens"], 1) for row in self.rows]
        loss = -math.fsum(row["log_likelihood"] for row in self.rows)
        to_bits = self.metrics["bits_per_byte"] * sum(sizes) / loss if loss else 1.0
        bits = [to_bits * loss for loss in self._losses(sizes)]
        return {
            "perplexity": Scores(self.rows, self._losses(tokens), tokens, perplexity_of, is_share=False),
            "bits_per_byte": Scores(self.rows, bits, sizes, _at_least_zero, is_share=False),
        }

    def blocks(self) -> Iterator[Block]:
        if len(self.rows) < _FEW_WINDOWS:
            yield (
                f"Intervals come from the spread between windows, and the text fills {len(self.rows)}. "
                "A longer text or a smaller --window gives more."
            )

    def _losses(self, sizes: list[int]) -> list[float]:
        return [-row["log_likelihood"] / size for row, size in zip(self.rows, sizes, strict=True)]
