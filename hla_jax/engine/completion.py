"""The results of generation."""

import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from hla_jax.forks import require_unforked

Piece = TypeVar("Piece")


@dataclass(frozen=True)
class Completion:
    text: str
    """The generated text, without the stop token or stop string. Empty if there is no tokenizer."""
    tokens: list[int]
    """The generated token ids, including the stop token."""
    finish_reason: str
    """One of "stop", "length" and "tool_calls"."""
    prompt_tokens: int
    cached_tokens: int = field(default=0, compare=False)
    """The number of prompt tokens that came from the cache. It is ignored when completions are compared."""
    logprobs: list[float] | None = None
    """Each token's log-probability, if requested."""
    top_logprobs: list[dict[int, float]] | None = None
    """With `logprobs=n`, the n likeliest tokens at each position."""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """Tool calls in OpenAI's format, with the arguments as a JSON string."""

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to a conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in extras.items() if v}


class Stream(Generic[Piece]):
    """An iterator over a reply as it is generated. Closing or dropping it cancels the request."""

    completion: Completion | None = None
    """The whole result, once the stream has ended."""

    def __init__(
        self, pieces: Generator[Piece, None, Completion], cancel: Callable[[], None] = lambda: None
    ) -> None:
        self._pieces, self._cancel, self._is_closed = pieces, cancel, False
        self._reading = threading.Lock()

    def __iter__(self) -> Iterator[Piece]:
        return self

    def __next__(self) -> Piece:
        require_unforked()
        with self._reading:
            try:
                if not self._is_closed:
                    piece = next(self._pieces)
                    if not self._is_closed:
                        return piece
            except StopIteration as end:
                if not self._is_closed:  # or the reply was cut off
                    self.completion = end.value or self.completion
            self._pieces.close()
        raise StopIteration

    def close(self) -> None:
        """Cancels the request. Any thread may call it, and one that waits for a piece then sees the end."""
        self._is_closed = True
        self._cancel()
        if self._reading.acquire(blocking=False):
            try:
                self._pieces.close()
            finally:
                self._reading.release()
