"""Tracks each session's owner, expiry and messages. The engine worker holds its tokens and KV cache."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from hla_jax.server.errors import ApiError
from hla_jax.server.messages import Message
from hla_jax.server.settings import MAX_SESSIONS
from hla_jax.server.worker import no_session


@dataclass
class Entry:
    scope: str
    id: str = field(default_factory=lambda: f"session_{secrets.token_hex(16)}")
    tokens: Sequence[int] = ()
    users: int = 0
    last_used: float = field(default_factory=time.monotonic)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    messages: Sequence[Message] = ()
    message_bytes: int = 0  # of the bodies that brought them

    def require_text(self) -> None:
        if self.messages:
            raise ApiError(409, "session_has_chat", "this session holds a chat; add to it as messages")

    def require_chat(self) -> None:
        if self.tokens and not self.messages:
            reason = "this session holds plain text; for a chat, open another and send the text as a message"
            raise ApiError(409, "session_has_text", reason)


class SessionRegistry:
    def __init__(self, idle_seconds: float, send: Callable[..., None]) -> None:
        self._idle_seconds, self._send = idle_seconds, send
        self._entries: dict[str, Entry] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def open(self, scope: str) -> Entry:
        if sum(entry.scope == scope for entry in self._entries.values()) >= MAX_SESSIONS:
            raise ApiError(429, "too_many_sessions", f"{MAX_SESSIONS} sessions are open; close one")
        entry = Entry(scope)
        self._entries[entry.id] = entry
        self._send("copy_session", None, entry.id)
        return entry

    def find(self, session: str, scope: str) -> Entry:
        """Looks up a session. One that belongs to another API key is reported as missing."""
        if (entry := self._entries.get(session)) is None or entry.scope != scope:
            raise no_session()
        return entry

    def close(self, entry: Entry) -> None:
        del self._entries[entry.id]
        self._send("close_session", entry.id)

    def describe(self, entry: Entry) -> dict[str, Any]:
        idle = 0 if entry.users else time.monotonic() - entry.last_used
        expires_in = max(round(self._idle_seconds - idle, 1), 0)
        return {"id": entry.id, "object": "session", "tokens": len(entry.tokens), "expires_in": expires_in}

    def expire(self) -> None:
        for entry in list(self._entries.values()):
            if not entry.users and time.monotonic() - entry.last_used > self._idle_seconds:
                self.close(entry)

    @contextlib.asynccontextmanager
    async def using(self, entry: Entry, changes: bool) -> AsyncIterator[None]:
        """Keeps a session from expiring. Requests that change it run one at a time."""
        entry.users += 1
        try:
            async with entry.lock if changes else contextlib.nullcontext():
                yield
        finally:
            entry.users, entry.last_used = entry.users - 1, time.monotonic()

    @contextlib.contextmanager
    def draft_of(self, entry: Entry) -> Iterator[Entry]:
        """Yields a fork of a session, which replaces the session unless the block raises."""
        draft = Entry(entry.scope, tokens=entry.tokens)
        self._send("copy_session", entry.id, draft.id)
        try:
            yield draft
            self.find(entry.id, entry.scope).tokens = draft.tokens
            self._send("copy_session", draft.id, entry.id)
        finally:
            self._send("close_session", draft.id)
