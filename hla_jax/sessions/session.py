"""A context that keeps its KV cache and recurrent state between calls."""

import contextlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, Self, Unpack

import jax

from hla_jax.cache.tiers.disk_pages import LostPages
from hla_jax.checkpoint.saving import raise_everywhere
from hla_jax.engine.completion import Completion
from hla_jax.engine.engine import Engine
from hla_jax.engine.requests import Request
from hla_jax.engine.sampling_params import GenerationOptions
from hla_jax.errors import CheckpointError, ConfigError, HlaError, PromptError, brief
from hla_jax.forks import require_unforked
from hla_jax.prompts.inputs import Prompt, Tokens
from hla_jax.sessions import archive, transfer
from hla_jax.sessions.identity import Fingerprint
from hla_jax.sessions.state import SessionState, state_after


class Session:
    """A context from `LLM.session` or `LLM.resume`. A call that fails or is interrupted leaves it unchanged.

    It holds its cache until it is closed or dropped. If the engine evicts the cache, it is recomputed.
    """

    def __init__(self, engine: Engine, fingerprint: Fingerprint, state: SessionState | None = None) -> None:
        self._engine, self._fingerprint, self._mutex = engine, fingerprint, threading.RLock()
        self.state = state or SessionState()
        """Its tokens and cache, for the library's own tools. It may change between releases."""

    def __repr__(self) -> str:
        return f"Session({len(self.tokens):,} tokens)"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> "Session":
        return self.fork()

    def __deepcopy__(self, memo: object) -> "Session":
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise ConfigError("a session cannot be pickled; use session.save(path) and llm.resume(path)")

    @property
    def tokens(self) -> list[int]:
        """All token ids that were appended and generated."""
        return list(self.state.context.ids)

    def append(self, prompt: Prompt, images: Sequence[Any] = ()) -> Self:
        """Adds text or ids, and computes them now. Each piece of text is tokenised by itself."""
        with self._lock:
            self._compute(self._followed_by(prompt, images))
        return self

    def generate(
        self, prompt: Prompt = (), images: Sequence[Any] = (), **options: Unpack[GenerationOptions]
    ) -> Completion:
        """Appends `prompt`, continues the context as `LLM.generate` does, and keeps the new tokens."""
        with self._lock:
            if not (context := self._followed_by(prompt, images)).ids:
                raise PromptError("the session is empty; append a prompt first")
            (request,) = self._engine.continuations([context], options)
            self._run(request, context)
            return request.completion()

    def fork(self) -> "Session":
        """Returns an independent copy of the session. The two share pages until one of them writes."""
        return Session(self._engine, self._fingerprint, self.state)

    def close(self) -> None:
        """Frees the session's cache. It keeps its tokens, so it can still be used."""
        with self._mutex:
            self.state = SessionState(self.state.context)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which replaces an earlier save once it is whole. Every process must call this."""
        file = archive.file_at(path)
        with self._lock:
            for is_last_try in (False, True):
                self._compute(self.state.context)
                try:
                    return self._write(file)
                except LostPages as loss:
                    if is_last_try:
                        raise loss.error from None

    @property
    def _lock(self) -> contextlib.AbstractContextManager[bool]:
        require_unforked()
        return self._mutex

    def _write(self, file: Path) -> None:
        (context, cache), error = self.state, None
        manifest = {"model": self._fingerprint(), **transfer.manifest_of(context, cache)}
        pieces = transfer.pieces_of(self._engine, context, cache)
        if not self._engine.model.mesh or jax.process_count() == 1:
            return archive.write_archive(file, manifest, pieces)
        try:
            if jax.process_index() == 0:
                archive.write_archive(file, manifest, pieces)
        except HlaError as cause:
            error = cause
        for _ in pieces:  # every process must read each piece, even if process 0 has failed to write
            pass
        raise_everywhere(error)

    def _followed_by(self, prompt: Any, images: Any) -> Tokens:
        now, prompts = self.state, self._engine.prompts
        return now.followed_by(
            prompts.read_piece(prompt, images, not now.context.ids, now.context.ids), prompts
        )

    def _compute(self, context: Tokens) -> None:
        self._engine.weights_version()  # drops a cache of earlier weights
        self._run(self.state.prefill(context), context)

    def _run(self, request: Request, context: Tokens) -> None:
        cache = self._engine.run_from(self.state.cache, request, keep=True)
        self.state = state_after(request, context, cache)


def resume(engine: Engine, fingerprint: Fingerprint, path: str | os.PathLike[str]) -> Session:
    with archive.opened(file := archive.file_at(path)) as saved:
        theirs, ours = dict(saved.manifest["model"]), fingerprint()
        if changes := [key for key in theirs | ours if theirs.get(key) != ours.get(key)]:
            diff = "; ".join(f"{k} was {brief(theirs.get(k))}, not {brief(ours.get(k))}" for k in changes)
            raise CheckpointError(f"{file} is a session of another model, or of other settings: {diff}")
        context = transfer.read_context(saved, engine.prompts)
        try:
            cache = engine.import_cache(saved.manifest["computed"], saved)
        except LostPages as loss:
            raise loss.error from None
        return Session(engine, fingerprint, SessionState(context, cache))
