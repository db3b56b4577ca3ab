"""Decides how many tokens to draft, from the size of the batch and from how often drafts were right.

It reads no clock, so that all processes of a mesh decide alike, and a run can be repeated.
"""

import dataclasses
import math
from collections.abc import Sequence

LEAST_CHANCE = 0.25  # below this chance of being accepted, a token does not pay for its row
_NEARLY_FREE_SHARE = 1 / 16  # of `step_tokens`; with more sequences than that, the least chance rises
_MEMORY = 0.85  # the weight that earlier proposals keep when another is scored


@dataclasses.dataclass(frozen=True)
class DraftBudget:
    """Further rows are cheap only while reading the weights limits a step, so drafts fill it up to there."""

    draft_tokens: int
    step_tokens: int
    """The rows of one data-parallel rank that anchors and drafts may take together."""

    def per_sequence(self, decoding: int) -> int:
        return max(0, min(self.draft_tokens, self.step_tokens // max(decoding, 1) - 1))

    def least_chance(self, decoding: int) -> float:
        """A batch shares the reading of the weights, so a token saves less, while its row costs the same."""
        return LEAST_CHANCE * math.sqrt(max(1, decoding / max(1, _NEARLY_FREE_SHARE * self.step_tokens)))

    def most_drafting(self, slots: int) -> int:
        """Bounds the sequences of a rank that have drafts in one step."""
        return max(1, min(slots, self.step_tokens // 2))

    def most_verified(self, slots: int) -> int:
        """Bounds the rows that their anchors and drafts take."""
        return min(self.step_tokens, slots * (self.draft_tokens + 1))

    def drafted_rows(self, drafting: int, rows: int) -> int:
        """Bounds the drafts in a step of so many `rows`, in which `drafting` sequences have any."""
        return min(drafting * self.draft_tokens, min(rows, self.step_tokens) - 1)


class Acceptance:
    """Estimates the chance that one request's next drafted token is right, if those before it are.

    A proposal is scored against the tokens that were generated, so it need not have been verified.
    """

    def __init__(self) -> None:
        self._right = self._tried = 1.0
        self._position = 0
        self._proposal: Sequence[int] = ()

    def expect(self, position: int, proposal: Sequence[int]) -> None:
        self._position, self._proposal = position, proposal

    def score(self, tokens: Sequence[int]) -> None:
        if generated := tokens[self._position : self._position + len(self._proposal)]:
            right = matching(self._proposal, generated)
            self._right = _MEMORY * self._right + right
            self._tried = _MEMORY * self._tried + min(right + 1, len(generated))
            self._proposal = ()

    def worthwhile(self, most: int, least_chance: float) -> int:
        """Counts the drafted tokens, up to `most`, that are likely enough to be accepted."""
        rate = self._right / self._tried
        return sum(rate**count >= least_chance for count in range(1, most + 1))

    def is_probe_due(self, length: int, interval: int) -> bool:
        return length >= self._position + interval


def matching(drafts: Sequence[int], tokens: Sequence[int]) -> int:
    """Counts the drafts before the first that differs from `tokens`."""
    differing = (
        nth for nth, (draft, token) in enumerate(zip(drafts, tokens, strict=False)) if draft != token
    )
    return next(differing, min(len(drafts), len(tokens)))
