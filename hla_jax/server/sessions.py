"""Who owns which session, and when it expires. Their contents are the worker's."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hla_jax.server.errors import ApiError
from hla_jax.server.settings import MAX_SESSIONS
from hla_jax.server.worker import no_session


def _new_id() -> str:
    return f"session_{secrets.token_hex(16)}"


@dataclass
class Entry:
    scope: str
    id: str = field(default_factory=_new_id)
    tokens: int = 0
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Directory:
    def __init__(self, idle_seconds: float, tell_worker: Callable[..., None]) -> None:
        self._idle_seconds, self._tell_worker = idle_seconds, tell_worker
        self._entries: dict[str, Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def open(self, scope: str) -> Entry:
        if sum(entry.scope == scope for entry in self._entries.values()) >= MAX_SESSIONS:
            raise ApiError(429, "too_many_sessions", f"{MAX_SESSIONS} sessions are open; close one")
        entry = Entry(scope)
        self._entries[entry.id] = entry
        self._tell_worker("copy_session", None, entry.id)
        return entry

    def find(self, session: str, scope: str) -> Entry:
        """Another key's looks like none."""
        if (entry := self._entries.get(session)) is None or entry.scope != scope:
            raise no_session()
        return entry

    def close(self, entry: Entry) -> None:
        del self._entries[entry.id]
        self._tell_worker("close_session", entry.id)

    def describe(self, entry: Entry) -> dict[str, Any]:
        left = self._idle_seconds - (0 if entry.users else time.monotonic() - entry.last_used)
        return {
            "id": entry.id,
            "object": "session",
            "tokens": entry.tokens,
            "expires_in": max(round(left, 1), 0),
        }

    def expire(self) -> None:
        for entry in list(self._entries.values()):
            if not entry.users and time.monotonic() - entry.last_used > self._idle_seconds:
                self.close(entry)

    @contextlib.asynccontextmanager
    async def using(self, entry: Entry, changes: bool) -> AsyncIterator[None]:
        """Changes come one after another."""
        entry.users += 1
        try:
            async with entry.changing if changes else contextlib.nullcontext():
                yield
        finally:
            entry.users, entry.last_used = entry.users - 1, time.monotonic()

    @contextlib.contextmanager
    def draft_of(self, entry: Entry) -> Iterator[Entry]:
        """A fork, which takes its place unless there is an error."""
        draft = Entry(entry.scope, tokens=entry.tokens)
        self._tell_worker("copy_session", entry.id, draft.id)
        try:
            yield draft
            self.find(entry.id, entry.scope).tokens = draft.tokens
            self._tell_worker("copy_session", draft.id, entry.id)
        finally:
            self._tell_worker("close_session", draft.id)
