"""The scheduler's record of a request's progress."""

from dataclasses import dataclass

from hla_jax.cache.block_manager import Allocation
from hla_jax.engine.options import SchedulingParams
from hla_jax.engine.requests import Request
from hla_jax.engine.sharing import Prefix


@dataclass(eq=False)
class ScheduledSequence:
    request: Request
    params: SchedulingParams
    order: tuple[int, int] = (0, 0)  # the queue's sort key
    call: int = 0  # equal for requests that were submitted together
    prefix: Prefix | None = None  # None if it neither reads nor fills the prefix cache
    allocation: Allocation | None = None
    computed: int = 0  # tokens that are in the cache, or in a step in flight
    shared_pages: int = 0
    last_step: int = 0
    slice: float | None = None  # prefill tokens per step while other calls decode, as learnt by `Pacer`
    suspect_until: int = 0  # the position at which its chunk ended in a step that failed
    has_lost_pages: bool = False
    is_stale: bool = False  # the weights changed while it ran, so no session may keep its cache
    drafts: tuple[int, ...] = ()  # proposed tokens after its newest one, which no step has taken yet
    awaits_drafts: bool = False  # whether its next token will likely get drafts, so that no step runs ahead

    @property
    def done(self) -> bool:
        return self.request.done

    @property
    def rank(self) -> int | None:
        """The data-parallel rank on which it is running."""
        return self.allocation.rank if self.allocation else None

    @property
    def remaining(self) -> int:
        return len(self.request.tokens) - self.computed
