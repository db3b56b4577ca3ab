"""A context that stays computed between calls."""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import jax

from hla_jax.cache.session_cache import SessionCache
from hla_jax.cache.tiers.disk_pages import LostPages
from hla_jax.checkpoint.saving import raise_everywhere
from hla_jax.engine.completion import Completion, completion_of
from hla_jax.engine.engine import Engine
from hla_jax.engine.requests import Generation, Request
from hla_jax.errors import CheckpointError, HlaError, PromptError, brief
from hla_jax.prompts.inputs import Prompt, PromptReader, Tokens
from hla_jax.sessions import archive, transfer
from hla_jax.sessions.state import State, after


class Owner(Protocol):
    """What a session needs of its `LLM`."""

    _engine: Engine
    _prompts: PromptReader

    def _continuations(self, prompts: list[Tokens], options: Mapping[str, Any]) -> list[Generation]: ...

    def _run(self, requests: list[Request]) -> object: ...

    def _identity(self) -> dict[str, Any]: ...


class Session:
    """Made by `LLM.session` and `LLM.resume`. A call that fails or is interrupted leaves it as it was.

    It holds its cache until it is closed or dropped. If the engine needs the room, it is computed again.
    """

    def __init__(self, owner: Owner, context: Tokens | None = None, kept: SessionCache | None = None) -> None:
        self._owner, self._lock = owner, threading.RLock()
        self._now = State(context, kept) if context else State()

    def __repr__(self) -> str:
        return f"Session({len(self.tokens):,} tokens)"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def tokens(self) -> list[int]:
        """All that were appended and generated."""
        return list(self._now.context.ids)

    def append(self, prompt: Prompt, images: Sequence[Any] = ()) -> Self:
        """Adds text or ids, and computes them now. Each piece of text is tokenised by itself."""
        with self._lock:
            self._compute(self._followed_by(prompt, images))
        return self

    def generate(self, prompt: Prompt = (), images: Sequence[Any] = (), **options: Any) -> Completion:
        """As `LLM.generate`, after all so far and then `prompt`. It keeps the new tokens."""
        with self._lock:
            if not (context := self._followed_by(prompt, images)).ids:
                raise PromptError("the session is empty; append a prompt first")
            (request,) = self._owner._continuations([context], options)
            self._run(request, context)
            return completion_of(request)

    def fork(self) -> "Session":
        """Another that goes its own way from here. They share their pages until one of them writes."""
        return Session(self._owner, *self._now)

    def close(self) -> None:
        """Gives its cache back. It keeps its tokens, so it can still be used."""
        with self._lock:
            self._now = State(self._now.context)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which replaces an earlier save once it is whole. Every process must call this."""
        file, engine = archive.file_at(path), self._owner._engine
        with self._lock:
            for is_last_try in (False, True):
                self._compute(self._now.context)
                try:
                    return self._write(file)
                except LostPages as loss:
                    if not isinstance(loss, transfer.TakenPages):
                        engine.note_loss(loss)
                    if is_last_try:
                        raise loss.error from None

    def _write(self, file: Path) -> None:
        (context, kept), owner, error = self._now, self._owner, None
        manifest = {"model": owner._identity(), **transfer.facts_of(context, kept)}
        pieces = transfer.pieces_of(owner._engine, context, kept)
        if not owner._engine.runner.model.mesh or jax.process_count() == 1:
            return archive.write_archive(file, manifest, pieces)
        try:
            if jax.process_index() == 0:
                archive.write_archive(file, manifest, pieces)
        except HlaError as cause:
            error = cause
        for _ in pieces:  # all read each piece, even if the first can write no more
            pass
        raise_everywhere(error)

    def _followed_by(self, prompt: Any, images: Any) -> Tokens:
        now, prompts = self._now, self._owner._prompts
        return now.followed_by(prompts.read_piece(prompt, images, is_first=not now.context.ids), prompts)

    def _compute(self, context: Tokens) -> None:
        self._owner._engine.notice_new_weights()
        self._run(self._now.reading(context), context)

    def _run(self, request: Request, context: Tokens) -> None:
        request.origin, request.keeps = self._now.kept, True
        try:
            self._owner._run([request])
            with self._owner._engine.exclusive():  # the thread that finished it may not be done with it
                self._now = after(request, context)
        finally:
            request.origin = request.kept = None  # or a traceback would keep their pages held


def resume(owner: Owner, path: str | os.PathLike[str]) -> Session:
    with archive.opened(file := archive.file_at(path)) as saved:
        theirs, ours = dict(saved.manifest["model"]), owner._identity()
        if changes := [key for key in theirs | ours if theirs.get(key) != ours.get(key)]:
            told = "; ".join(
                f"{key} was {brief(theirs.get(key))}, not {brief(ours.get(key))}" for key in changes
            )
            raise CheckpointError(f"{file} is a session of another model, or of other settings: {told}")
        context = transfer.context_in(saved, owner._prompts)
        try:
            return Session(owner, context, transfer.cache_in(saved, owner._engine))
        except LostPages as loss:
            owner._engine.note_loss(loss)
            raise loss.error from None
