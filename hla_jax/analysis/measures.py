"""Measures of the error between our results and a reference's."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest relative L2 error of a row. A row's norm counts as at least 0.1 of the median."""
    actual, expected = (np.asarray(x, np.float64).reshape(len(x), -1) for x in (actual, expected))
    lengths = np.linalg.norm(expected, axis=1)
    errors = np.linalg.norm(actual - expected, axis=1) / np.maximum(lengths, 0.1 * np.median(lengths) + 1e-30)
    return float(errors.max()) if np.isfinite(errors).all() else np.inf


def compare_selections(
    actual: Int[np.ndarray, "tokens picks"],
    expected: Int[np.ndarray, "tokens picks"],
    scores: Callable[[int, np.ndarray], np.ndarray],
) -> tuple[float, int]:
    """Returns the widest score gap between swapped picks, and the number of tokens whose sets differ.

    A gap is relative to its token's largest score. Our `scores(token, ids)` tell a near tie from a fault.
    """
    differing = np.flatnonzero((np.sort(actual) != np.sort(expected)).any(axis=1))
    gaps = [0.0]
    for token in differing.tolist():
        ours, theirs = (np.unique(ids[token][ids[token] >= 0]) for ids in (actual, expected))
        swapped = np.setxor1d(ours, theirs)
        if len(ours) != len(theirs) or not len(swapped):
            gaps.append(np.inf)
            continue
        among = scores(token, swapped)
        gaps.append(np.ptp(among) / (max(np.abs(scores(token, ours)).max(), np.abs(among).max()) + 1e-30))
    return float(np.nan_to_num(np.max(gaps), nan=np.inf, posinf=np.inf)), len(differing)


def log_softmax(logits: Float[np.ndarray, "*rows vocab"]) -> Float[np.ndarray, "*rows vocab"]:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def divergences(
    actual: Float[np.ndarray, "tokens vocab"], expected: Float[np.ndarray, "tokens vocab"]
) -> Float[np.ndarray, " tokens"]:
    """Returns KL(expected || actual) of each row, in nats."""
    rows = zip(map(log_softmax, expected), map(log_softmax, actual), strict=True)
    return np.array([max(0.0, np.exp(p) @ np.nan_to_num(p - q, neginf=0)) for p, q in rows])
