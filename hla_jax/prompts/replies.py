"""Turns generated tokens into text as they arrive, and watches for stop strings."""

import codecs
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from hla_jax.prompts.vocabulary import Vocabulary


class Delta(NamedTuple):
    """New text of a reply."""

    kind: Literal["reasoning", "text"]
    text: str


class Channel:
    """Decodes bytes incrementally, holding back a partial character or the start of a stop string."""

    def __init__(self, stop: Sequence[str] = ()) -> None:
        self.stopped = False
        self._stop, self._held = stop, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, data: bytes, final: bool = False) -> str:
        """Returns the text that can no longer change."""
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(data, final)
        if hits := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(hits)]
        starts = range(0 if final else len(text))
        end = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stop)), len(text))
        self._held = text[end:]
        return text[:end]


class Reply:
    """A reply without a chat format. Without a vocabulary it has no text."""

    def __init__(self, vocabulary: Vocabulary | None, stop: Sequence[str]) -> None:
        self.deltas: list[Delta] = []
        self.tool_calls: list[dict[str, Any]] = []
        self._vocabulary = vocabulary
        self._channels = {"reasoning": Channel(), "text": Channel(stop)}

    @property
    def stopped(self) -> bool:
        return self._channels["text"].stopped

    def add(self, token: int) -> None:
        if self._vocabulary:
            self._write("text", self._vocabulary.token_bytes(token, skip_special=True))

    def finish(self, cut: bool = False) -> None:
        """Flushes held text. `cut` means that the model had not ended its reply."""
        self._write("reasoning", b"", final=True)
        self._write("text", b"", final=True)

    def joined(self, kind: str) -> str:
        return "".join(delta.text for delta in self.deltas if delta.kind == kind)

    def _write(self, kind: Literal["reasoning", "text"], data: bytes, final: bool = False) -> None:
        if text := self._channels[kind].add(data, final):
            self.deltas.append(Delta(kind, text))


NewReply = Callable[[Sequence[str]], Reply]  # makes a `Reply`, given the stop strings
