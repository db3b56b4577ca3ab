"""Chooses tokens as `sampling` does, in NumPy, for a device that cannot. A seed gives the same noise."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Float, UInt32

from hla_jax.engine.options import MAX_TOP_LOGPROBS
from hla_jax.engine.sampling import Choice, Chosen

Row = Float[np.ndarray, " vocab"]
Words = UInt32[np.ndarray, " count"]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_TINY = np.finfo(np.float32).tiny


def choose(logits: Float[Array, "rows vocab"], choices: Sequence[Choice]) -> list[Chosen]:
    """One result for each choice; further rows are padding."""
    with np.errstate(all="ignore"):  # logits that are not finite are reported in the result
        return list(map(_choose_row, np.asarray(logits), choices))


def _choose_row(row: Row, choice: Choice) -> Chosen:
    finite, token, shifted = np.isfinite(row).all(), row.argmax(), row - row.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    if choice.forced >= 0:
        token = choice.forced
    elif finite and np.float32(choice.temperature) >= _TINY:
        token = _draw(row, shifted / np.float32(choice.temperature), choice)
    likeliest = np.zeros(min(MAX_TOP_LOGPROBS, len(row)), np.int64)
    if finite and choice.alternatives:
        candidates = np.flatnonzero(row >= _nth_largest(row, len(likeliest)))
        likeliest = candidates[np.argsort(-row[candidates], kind="stable")[: len(likeliest)]]
    return Chosen(token, logprobs[token], finite, likeliest, logprobs[likeliest])


def _nth_largest(row: Row, n: int) -> np.float32:
    return np.partition(row, -n)[-n]


def _draw(row: Row, scaled: Row, choice: Choice) -> np.intp:
    """Tokens that tie with the last one kept are kept too."""
    kept = np.arange(len(row))
    if 0 < choice.top_k < len(row):
        kept = np.flatnonzero(row >= _nth_largest(row, int(choice.top_k)))
    if np.float32(choice.top_p) < 1:
        falling = kept[np.argsort(-row[kept])]
        mass = np.cumsum(np.exp(scaled[falling]), dtype=np.float64)
        kept = kept[row[kept] >= row[falling[np.searchsorted(mass, float(choice.top_p) * mass[-1])]]]
    return kept[np.argmax(scaled[kept] + _gumbel(choice, kept.astype(np.uint32)))]


def _gumbel(choice: Choice, tokens: Words) -> Float[np.ndarray, " count"]:
    """The entries at `tokens` of `jax.random.gumbel`, for the key with the draw folded in."""
    key = np.concatenate(_threefry(np.array(choice.key, np.uint32), np.array([choice.draw], np.uint32)))
    bits = np.bitwise_xor(*_threefry(key, tokens))
    uniform = (bits >> 9).astype(np.float32) * np.float32(2**-23)
    return -np.log(-np.log(np.maximum(uniform, _TINY)))


def _threefry(key: UInt32[np.ndarray, "2"], counters: Words) -> tuple[Words, Words]:
    """Threefry-2x32 with 20 rounds, of counters whose high words are zero."""
    keys = key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    a, b = np.full_like(counters, keys[0]), counters + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + np.uint32(group)
    return a, b
