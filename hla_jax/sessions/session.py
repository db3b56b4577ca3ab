"""A context that keeps its KV cache and recurrent state between calls."""

import contextlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn, Self, Unpack, overload

import jax

from hla_jax.cache.tiers.disk_pages import LostPages
from hla_jax.checkpoint.saving import raise_everywhere
from hla_jax.engine import hooking
from hla_jax.engine.completion import Completion
from hla_jax.engine.engine import Engine
from hla_jax.engine.requests import Generation
from hla_jax.engine.sampling_params import ChatOptions, SingleOptions
from hla_jax.errors import CheckpointError, ConfigError, HlaError, PromptError, brief
from hla_jax.forks import require_unforked
from hla_jax.layers.user_hooks import NO_HOOKS, HookSet
from hla_jax.prompts.inputs import Prompt, Tokens
from hla_jax.prompts.tokenizer import Messages, Thinking, Tools
from hla_jax.sessions import archive, history, transfer
from hla_jax.sessions.identity import Fingerprint
from hla_jax.sessions.state import SessionState, state_after

Images = Sequence[Any]


class Session:
    """A context from `LLM.session` or `LLM.resume`. A call that fails or is interrupted leaves it unchanged.

    It takes either messages, by `chat`, or raw text and ids, by `append` and `generate`.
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

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the conversation that `chat` has been given, with its replies."""
        return history.copy_messages(self.state.messages)

    def append(self, prompt: Prompt, images: Images = ()) -> Self:
        """Adds text or ids, and computes them now. Each piece of text is tokenised by itself."""
        with self._lock:
            self._compute(self._followed_by(prompt, images), self._engine.hooks)
        return self

    @overload
    def generate(
        self, prompt: Prompt = (), images: Images = (), *, n: None = None, **options: Unpack[SingleOptions]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompt: Prompt = (), images: Images = (), *, n: int, **options: Unpack[SingleOptions]
    ) -> list[Completion]: ...
    def generate(
        self,
        prompt: Prompt = (),
        images: Images = (),
        *,
        n: int | None = None,
        **options: Unpack[SingleOptions],
    ) -> Completion | list[Completion]:
        """Appends `prompt`, continues the context as `LLM.generate` does, and keeps the new tokens.

        With `n`, it returns a list of samples, and keeps the first.
        """
        with self._lock:
            if not (context := self._followed_by(prompt, images)).ids:
                raise PromptError("the session is empty; append a prompt first")
            self.state, completions = self._sample(self._engine.continuations([context], {**options, "n": n}))
        return completions[0] if n is None else completions

    @overload
    def chat(
        self,
        messages: Messages,
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        images: Images = (),
        n: None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Messages,
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        images: Images = (),
        n: int,
        **options: Unpack[ChatOptions],
    ) -> list[Completion]: ...
    def chat(
        self,
        messages: Messages,
        tools: Tools = None,
        thinking: Thinking = None,
        *,
        images: Images = (),
        n: int | None = None,
        **options: Unpack[ChatOptions],
    ) -> Completion | list[Completion]:
        """Adds `messages` to the conversation, answers the whole as `LLM.chat` does, and keeps the reply.

        Messages that begin with the session's own are taken as the whole conversation. `tools` and the
        options hold for this call only. With `n`, it returns a list of samples, and keeps the first.
        """
        with self._lock:
            if self.state.context.ids and not self.state.messages:
                raise PromptError(
                    "this session holds raw tokens from append or generate, so it cannot take messages; "
                    "start another with llm.session(), and put the text in a message"
                )
            whole = history.whole_conversation(
                self.state.messages, messages, images, self._engine.prompts.picture
            )
            state, completions = self._sample(
                self._engine.chats([whole], tools, thinking, [()], {**options, "n": n})
            )
            self.state = state._replace(messages=[*whole, history.copy_messages(completions[0].message)])
        return completions[0] if n is None else completions

    def fork(self) -> "Session":
        """Returns an independent copy of the session. The two share pages until one of them writes."""
        return Session(self._engine, self._fingerprint, self.state)

    def close(self) -> None:
        """Frees the session's cache. It keeps its tokens and messages, so it can still be used."""
        with self._mutex:
            self.state = self.state._replace(cache=None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which replaces an earlier save once it is whole. Every process must call this."""
        file = archive.file_at(path)
        with self._lock:
            for is_last_try in (False, True):
                self._compute(self.state.context, NO_HOOKS)  # a file cannot say which hooks made it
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
        error = None
        manifest = {"model": self._fingerprint(), **transfer.manifest_of(self._engine, self.state)}
        pieces = transfer.pieces_of(self._engine, self.state)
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
        if now.messages:
            raise PromptError(
                "this session holds a conversation, so it takes only messages; use session.chat, or go on "
                "from its tokens with llm.session().append(session.tokens)"
            )
        return now.followed_by(
            prompts.read_piece(prompt, images, not now.context.ids, now.context.ids), prompts
        )

    def _compute(self, context: Tokens, hooks: HookSet) -> None:
        self._engine.weights_version()  # drops a cache of earlier weights
        state = self.state.under(hooks)
        hooking.bind([request := state.prefill(context)], hooks)
        cache = self._engine.run_from(state.cache, request, keep=True)
        self.state = self.state._replace(context=context, cache=cache)

    def _sample(self, requests: Sequence[Generation]) -> tuple[SessionState, list[Completion]]:
        """Runs the samples of one prompt. Returns the state after the first, and all their completions."""
        first, *others = requests
        context = Tokens(first.tokens[:], first.images)
        cache = self._engine.run_from(self.state.cache_for(context), first, keep=True, others=others)
        return state_after(first, context, cache), [request.completion() for request in requests]


def resume(engine: Engine, fingerprint: Fingerprint, path: str | os.PathLike[str]) -> Session:
    with archive.opened(file := archive.file_at(path)) as saved:
        theirs, ours = dict(saved.manifest["model"]), fingerprint()
        if changes := [key for key in theirs | ours if theirs.get(key) != ours.get(key)]:
            diff = "; ".join(f"{k} was {brief(theirs.get(k))}, not {brief(ours.get(k))}" for k in changes)
            raise CheckpointError(f"{file} is a session of another model, or of other settings: {diff}")
        context = transfer.read_context(saved, engine.prompts)
        messages = transfer.read_messages(saved, context)
        try:
            cache = engine.import_cache(saved.manifest["computed"], saved)
        except LostPages as loss:
            raise loss.error from None
        return Session(engine, fingerprint, SessionState(context, cache, messages))
