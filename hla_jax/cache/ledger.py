"""Which pages and state slots are held, and by whom. Plain host Python."""

from array import array
from dataclasses import dataclass, field


@dataclass
class Holding:
    """All of one sequence's state, which is taken and given back as a unit."""

    slot: int
    pages: "array[int]" = field(default_factory=lambda: array("i"))


class Ledger:
    """Nothing is cleared on reuse: operators never use what a sequence has not written itself."""

    def __init__(self, slots: int, pages: int, page_size: int) -> None:
        self.total_pages, self._page_size = pages, page_size
        self._slots = list(reversed(range(slots)))
        # Returned pages go out first, so that a reserved pool touches as little memory as it can.
        self._returned = array("i")
        self._untouched = 0

    @property
    def free_pages(self) -> int:
        return self.total_pages - self._untouched + len(self._returned)

    def open(self, tokens: int) -> Holding | None:
        """A slot and pages for `tokens`, if there are both."""
        if not self._slots:
            return None
        holding = Holding(self._slots[-1])
        if not self.extend(holding, tokens):
            return None
        self._slots.pop()
        return holding

    def extend(self, holding: Holding, tokens: int) -> bool:
        """Adds pages until `tokens` fit. If there are too few, it adds none."""
        wanted = -(-tokens // self._page_size) - len(holding.pages)
        if wanted > self.free_pages:
            return False
        for _ in range(wanted):
            if self._returned:
                holding.pages.append(self._returned.pop())
            else:
                holding.pages.append(self._untouched)
                self._untouched += 1
        return True

    def close(self, holding: Holding) -> None:
        self._slots.append(holding.slot)
        self._returned.extend(reversed(holding.pages))
