"""Finds the submitted requests that may have an event, so that a step need not ask thousands that wait."""

import weakref
from collections.abc import Collection, Iterable

from hla_jax.engine.requests import Request

_CHECKS_PER_STEP = 64


class UpdatedRequests:
    """Knows which requests the engine has advanced or failed. Its caller holds the engine's lock."""

    def __init__(self) -> None:
        self._ids = weakref.WeakKeyDictionary[Request, int]()
        self._updated: set[int] = set()
        self._credit = 0

    def watch(self, request_id: int, request: Request) -> None:
        self._ids[request] = request_id
        self._updated.add(request_id)

    def add(self, requests: Iterable[Request]) -> None:
        if self._ids:
            self._updated.update(self._ids[request] for request in requests if request in self._ids)

    def take(self, open_ids: Collection[int]) -> list[int]:
        """Returns the ids to check, in order. At times that is all, since others may end a request too."""
        updated, self._updated = self._updated, set()
        self._credit += _CHECKS_PER_STEP
        if self._credit < len(open_ids):
            return sorted(updated)
        self._credit = 0
        return list(open_ids)
