"""What a mixer tells the planner about its arithmetic, traffic and working memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sharding.degrees import Degrees

FLOAT_BYTES = 4


@dataclass(frozen=True)
class StepShape:
    """The sizes of one data-parallel rank's step on a mesh."""

    degrees: Degrees
    tokens: int
    sequences: int
    split: bool
    """Whether the rank's devices share out the step's tokens."""
    cache_tokens: int
    page_axis: str = "tokens"
    """The logical axis that splits the rows of a page."""

    @property
    def page_shards(self) -> int:
        """The number of devices over which a sequence's pages are spread."""
        return self.degrees.parts(self.page_axis)

    @property
    def token_shards(self) -> int:
        """The number of devices that have the same heads. In a split step they have different tokens."""
        return self.degrees.rank_devices // self.degrees.attn_tp

    @property
    def head_gathers(self) -> int:
        """The number of shards of heads whose queries a device attends for, since they share its rows."""
        return self.page_shards // self.token_shards

    @property
    def rows(self) -> int:
        """The number of tokens on each device."""
        return self.tokens // self.token_shards if self.split else self.tokens


class Work(NamedTuple):
    """What one token needs beyond the products with weights: multiply-adds, and cached values read."""

    mixing: Any = 0
    read: Any = 0
    scoring: Any = 0
    """The indexer's multiply-adds."""
    scanned: Any = 0
    """The values of index keys that the indexer reads."""


class MixerCost:
    """A mixer's work and memory beyond its weights and cache, which the planner counts by itself.

    `itemsize` is the size in bytes of an activation, and in `on_device` that of a cached value.
    """

    def __init__(self, config: Any) -> None:
        self.config = config

    def per_token(self, visible: np.ndarray) -> Work:
        """Counts the work of a token that has `visible` positions before it."""
        return Work()

    def on_device(self, step: StepShape, work: Work, itemsize: int) -> tuple[Any, Any]:
        """Returns one device's multiply-adds for each token, and its bytes read for each sequence."""
        devices = step.degrees.rank_devices
        return work.mixing / devices, itemsize * work.read / devices

    def bytes_sent(self, step: StepShape, itemsize: int) -> float:
        """Counts what one device sends to the others that hold parts of a sequence."""
        return 0

    def working_bytes(self, step: StepShape, backend: str, itemsize: int) -> float:
        """Estimates the temporary memory of one device."""
        return 0


def ring_share(devices: int) -> float:
    """The share of an array that each device sends in a ring's all-gather or reduce-scatter."""
    return 1 - 1 / devices


def attention_bytes_sent(step: StepShape, heads: int, key: int, value: int, itemsize: int) -> float:
    """Queries go to every holder of pages, and the partial results come back."""
    queries, partials = key * itemsize, value * FLOAT_BYTES
    over_tokens = ring_share(step.token_shards) * (queries + partials if step.split else 2 * partials)
    over_heads = (step.head_gathers - 1) * (queries + partials)
    log_totals = (step.page_shards - 1) * step.head_gathers * FLOAT_BYTES
    return step.tokens * (heads // step.degrees.attn_tp) * (over_tokens + over_heads + log_totals)
