"""Who goes first, and how much long requests may hold. Time is in steps, on which all processes agree."""

from collections.abc import Sequence

from hla_jax.cache.size import CacheSize
from hla_jax.engine.sequence import ScheduledSequence

AGEING_STEPS = 100
"""So many steps of waiting count as one level of priority."""
LONG_TOKENS = 8192


def rank(priority: int, step: int, serial: int) -> tuple[int, int]:
    """The least goes first. All age alike, so the order of two requests never changes."""
    return step - priority * AGEING_STEPS, serial


def urgency(sequence: ScheduledSequence, step: int) -> tuple[int, int]:
    """Among running prompts, the least goes first: by aged priority, and then the shortest."""
    return -sequence.params.priority - (step - sequence.last_step) // AGEING_STEPS, sequence.remaining


def is_turn_of_the_oldest(step: int) -> bool:
    """In three sliced steps of four. A stream of shorter prompts would otherwise hold a long one back."""
    return step % 4 > 0


class LongShare:
    """Long requests together get three quarters of the pages and of the slots. A lone one may take all.

    Only pages that nobody else held count, so many questions on one document are short.
    """

    def __init__(self, size: CacheSize) -> None:
        self._most_short = min(size.pages // size.slots, LONG_TOKENS // size.page_size) + 1
        self.most_pages, self.most_slots = 3 * size.pages // 4, max(3 * size.slots // 4, 1)

    def is_long(self, pages: int) -> bool:
        return pages > self._most_short

    def has_room(self, running: Sequence[ScheduledSequence], pages: int) -> bool:
        held = self._held(running) if self.is_long(pages) else {}
        return not held or (len(held) < self.most_slots and sum(held.values()) + pages <= self.most_pages)

    def surplus(self, running: Sequence[ScheduledSequence]) -> ScheduledSequence | None:
        """The last long request, if they have grown past their share."""
        held = self._held(running)
        return [*held][-1] if len(held) > 1 and sum(held.values()) > self.most_pages else None

    def _held(self, running: Sequence[ScheduledSequence]) -> dict[ScheduledSequence, int]:
        own = {each: len(each.allocation.pages) - each.shared_pages for each in running if each.allocation}
        return {sequence: pages for sequence, pages in own.items() if self.is_long(pages)}
