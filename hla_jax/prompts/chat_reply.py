"""The base class of the parsers that split a chat's reply into reasoning, an answer and tool calls."""

import abc
import functools
import re
from collections.abc import Callable, Sequence

from hla_jax.prompts.calls.choice import ToolChoice
from hla_jax.prompts.calls.collector import CallCollector
from hla_jax.prompts.replies import Kind, Reply
from hla_jax.prompts.scanner import ANY_MARKER, END, MalformedError, Parser, Scanner, as_marker
from hla_jax.prompts.vocabulary import Vocabulary


class ChatReply(Reply, abc.ABC):
    """It accepts any tokens. Stop strings apply to the answer, and not to the reasoning or the calls."""

    _vocabulary: Vocabulary

    def __init__(self, vocabulary: Vocabulary, stop: Sequence[str], choice: ToolChoice) -> None:
        super().__init__(vocabulary, stop)
        self._scanner, self._choice = Scanner(vocabulary.markers), choice
        self._calls = CallCollector(self, choice)
        self._is_cut = False

    @abc.abstractmethod
    def _parse(self) -> Parser[None]:
        """Reads the whole reply from the scanner, up to its `END`."""

    @property
    def stopped(self) -> bool:
        return super().stopped or self._calls.has_too_many

    def add(self, token: int) -> None:
        if name := self._vocabulary.marker_names.get(token):
            self.feed(self._decoder.decode(b"", final=True) + as_marker(name))
        else:
            self.feed(self._decoder.decode(self._vocabulary.token_bytes(token, skip_special=True)))

    def finish(self, cut: bool = False) -> None:
        self._is_cut = cut
        self.feed(self._decoder.decode(b"", final=True) + END)
        super().finish()

    @functools.cached_property
    def _parser(self) -> Parser[None]:
        return self._parse()

    def feed(self, text: str) -> None:
        """Parses more of the reply, given in the scanner's form."""
        self._scanner.unread += text
        next(self._parser, None)

    def _show(self, kind: Kind, text: str) -> None:
        """Writes scanned text. Special tokens are left out of it, though a stop string may name them."""
        for nth, piece in enumerate(re.split(ANY_MARKER, text)):
            is_special = nth % 2 and not self._vocabulary.token_bytes(self._vocabulary.markers[piece], True)
            self._write(kind, piece, hidden=bool(is_special))

    def _attempt(self, parse: Callable[[], Parser[None]], opening: str) -> Parser[str]:
        """Runs a parser of calls. If they are malformed, returns what it read, which then stays text."""
        self._scanner.recorded = read = [opening]
        try:
            yield from parse()
        except MalformedError:
            is_cut_call = self._is_cut and (self._calls.is_open or opening)
            self._calls.abandon()
            if not is_cut_call:
                return "".join(read)
            self._scanner.unread = END
        finally:
            self._scanner.recorded = None
        return ""
