"""Scheduling order, and the quota of long requests. Time is in steps, on which all processes agree."""

from collections.abc import Sequence

from hla_jax.cache.size import CacheSize
from hla_jax.engine.sequence import ScheduledSequence

AGEING_STEPS = 100  # steps of waiting that count as one level of priority
LONG_TOKENS = 8192


def queue_order(priority: int, step: int, serial: int) -> tuple[int, int]:
    """Returns the waiting queue's sort key. All requests age alike, so their order never changes."""
    return step - priority * AGEING_STEPS, serial


def prefill_order(sequence: ScheduledSequence, step: int) -> tuple[int, int]:
    """Returns the sort key of a running prefill: aged priority, then the fewest remaining tokens."""
    return -sequence.params.priority - (step - sequence.last_step) // AGEING_STEPS, sequence.remaining


def oldest_goes_first(step: int) -> bool:
    """Whether the oldest prompt is prefilled first. It is in 3 steps of 4, so that it cannot starve."""
    return step % 4 > 0


class LongRequestQuota:
    """Long requests together get three quarters of the pages and of the slots. A lone one may take all.

    Only pages that no other request held count, so questions on one shared document are short.
    """

    def __init__(self, size: CacheSize) -> None:
        self._max_short = min(size.pages // size.slots, LONG_TOKENS // size.page_size) + 1
        self.max_pages, self.max_slots = 3 * size.pages // 4, max(3 * size.slots // 4, 1)

    def is_long(self, pages: int) -> bool:
        return pages > self._max_short

    def has_room(self, running: Sequence[ScheduledSequence], pages: int) -> bool:
        held = self._held(running) if self.is_long(pages) else {}
        return not held or (len(held) < self.max_slots and sum(held.values()) + pages <= self.max_pages)

    def over_quota(self, running: Sequence[ScheduledSequence]) -> ScheduledSequence | None:
        """Returns the last long request, if several together exceed the quota."""
        held = self._held(running)
        return [*held][-1] if len(held) > 1 and sum(held.values()) > self.max_pages else None

    def _held(self, running: Sequence[ScheduledSequence]) -> dict[ScheduledSequence, int]:
        own = {each: len(each.allocation.pages) - each.shared_pages for each in running if each.allocation}
        return {sequence: pages for sequence, pages in own.items() if self.is_long(pages)}
