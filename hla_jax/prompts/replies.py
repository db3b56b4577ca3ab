"""Turns generated tokens into text as they arrive, and watches for stop strings."""

import codecs
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from hla_jax.prompts.vocabulary import Vocabulary

Kind = Literal["reasoning", "text"]


class Delta(NamedTuple):
    """New text of a reply."""

    kind: Kind
    text: str


class CallDelta(NamedTuple):
    """A new piece of a tool call's arguments. The pieces with one `index` join to their JSON.

    A call that is cut off, or that turns out to be malformed, is missing from the completion's `tool_calls`.
    """

    kind: Literal["tool_call"]
    text: str
    index: int  # type: ignore[assignment]  # OpenAI's name for it
    id: str
    name: str


class StopWatcher:
    """Ends a text before its first stop string, and holds back what may be the start of one."""

    def __init__(self, stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self._stop, self._held = stop, ""
        self._is_shown: list[bool] = []  # for each held character

    def add(self, text: str, final: bool = False, hidden: bool = False) -> str:
        """Returns the text that can no longer change. `hidden` text counts only for stop strings."""
        if self.stopped or (hidden and not any(text in stop for stop in self._stop)):
            return ""
        if not self._stop:
            return text
        is_shown, text = self._is_shown + [not hidden] * len(text), self._held + text
        hits = [at for stop in self._stop if (at := text.find(stop)) >= 0]
        starts = range(0 if final else len(text))
        prefixes = (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stop))
        end = min(hits) if hits else next(prefixes, len(text))
        self.stopped, self._held, self._is_shown = bool(hits), text[end:], is_shown[end:]
        return "".join(itertools.compress(text[:end], is_shown))


class Reply:
    """A reply without a chat format. Without a vocabulary it has no text."""

    def __init__(self, vocabulary: Vocabulary | None, stop: Sequence[str]) -> None:
        self.deltas: list[Delta | CallDelta] = []
        self.tool_calls: list[dict[str, Any]] = []
        self.call_ids: list[str] = []  # of every call that was begun
        self._vocabulary, self._answer = vocabulary, StopWatcher(stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def stopped(self) -> bool:
        return self._answer.stopped

    def add(self, token: int) -> None:
        if not self._vocabulary:
            return
        if data := self._vocabulary.token_bytes(token, skip_special=True):
            self._write("text", self._decoder.decode(data))
        else:
            self._write("text", self._vocabulary.marker_names.get(token, ""), hidden=True)

    def finish(self, cut: bool = False) -> None:
        """Flushes held text. `cut` means that the model had not ended its reply."""
        self._write("text", self._decoder.decode(b"", final=True), final=True)

    def joined(self, kind: str) -> str:
        return "".join(delta.text for delta in self.deltas if delta.kind == kind)

    def _write(self, kind: Kind, text: str, final: bool = False, hidden: bool = False) -> None:
        if text := self._answer.add(text, final, hidden) if kind == "text" else text * (not hidden):
            self.deltas.append(Delta(kind, text))


NewReply = Callable[[Sequence[str]], Reply]  # makes a `Reply`, given the stop strings
