"""Prompt lookup: a draft that repeats what followed the same tokens earlier in the context."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from hla_jax.engine.speculation.draft import Draft, DraftSequence, DraftStep

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 16


class NgramDraft(Draft):
    default_tokens, probe_interval = 7, 1

    def propose(self, step: DraftStep) -> Sequence[Sequence[int]]:
        return [continuation(_as_array(each), each.count) if each.count else () for each in step.sequences]


def continuation(tokens: Int[np.ndarray, " tokens"], count: int) -> list[int]:
    """Continues the longest earlier match of the last tokens. Of equal matches, it takes the latest."""
    ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    while len(ends) and matched < min(_LONGEST_MATCH, len(tokens)):
        longer = ends[(ends >= matched) & (tokens[ends - matched] == tokens[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < _SHORTEST_MATCH:
        return []
    # A short match is weak evidence, and so gets a short draft. One near the end is a loop, which repeats.
    count = count if matched == _LONGEST_MATCH else min(count, matched)
    return np.resize(tokens[ends[-1] + 1 :][:count], count).tolist()


def _as_array(sequence: DraftSequence) -> Int[np.ndarray, " tokens"]:
    """Converts only the new tokens, since a context may have a million."""
    tokens, (buffer, known) = sequence.tokens, sequence.state.get("buffer", (np.empty(0, np.int32), 0))
    if len(tokens) > len(buffer):
        buffer = np.concatenate([buffer[:known], np.empty(2 * len(tokens) - known, np.int32)])
    buffer[known : len(tokens)] = tokens[known:]
    sequence.state["buffer"] = buffer, len(tokens)
    return buffer[: len(tokens)]
