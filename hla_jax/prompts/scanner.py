"""Reads a reply as it is generated, for parsers that are written as generators.

A parser yields when it needs more text. In that text a control token is its name between two lone
surrogates, which decoded bytes never hold. So text that spells a marker stays text.
"""

import functools
from collections.abc import Callable, Container, Generator
from typing import Any, TypeVar

import regex

Result = TypeVar("Result")
Parser = Generator[None, None, Result]
Match = Any  # of the `regex` package, which unlike `re` can tell that more text might complete a match

MARK, END_MARK, END = "\ud800", "\ud801", "\ud802"  # END follows the last token
ANY_MARKER = f"{MARK}([^{END_MARK}]*){END_MARK}"
PLAIN = f"[^{MARK}-{END}]"  # one character of ordinary text
SPACE = r"\s{0,64}"
_UNMARKED = dict.fromkeys(map(ord, (MARK, END_MARK, END)))
_compiled = functools.lru_cache(256)(functools.partial(regex.compile, flags=regex.S | regex.ASCII))


class MalformedError(Exception):
    """The text is not in the form that a parser expects."""


def as_marker(name: str) -> str:
    """Returns a control token as it stands in the text that a parser reads."""
    return f"{MARK}{name}{END_MARK}"


def markers_as_text(text: str) -> str:
    """Returns text with each control token as its letters."""
    return text.translate(_UNMARKED)


class Scanner:
    """Matches patterns against a reply that is still arriving.

    Patterns must say where they end: one that more text could lengthen matches too early.
    """

    def __init__(self, markers: Container[str]) -> None:
        self.unread, self._markers = "", markers
        self.recorded: list[str] | None = None  # what was read since a caller put a list here

    def tag(self, name: str) -> str:
        """Returns the pattern for a control token, or for its letters if the vocabulary lacks it."""
        return regex.escape(as_marker(name) if name in self._markers else name)

    def peek(self, pattern: str) -> Parser[Match | None]:
        """Matches at the start of the unread text, and waits until that is decided."""
        while True:
            found = _compiled(pattern).match(self.unread, partial=not self.unread.endswith(END))
            if not (found and found.partial):
                return found
            yield

    def accept(self, pattern: str) -> Parser[Match | None]:
        if found := (yield from self.peek(pattern)):
            self._take(found.end())
        return found

    def expect(self, pattern: str) -> Parser[Match]:
        if not (found := (yield from self.accept(pattern))):
            raise MalformedError
        return found

    def until(self, pattern: str, receive: Callable[[str], object]) -> Parser[Match]:
        """Reads through the next match. The text before it goes to `receive` as soon as it is certain."""
        while True:
            has_ended = self.unread.endswith(END)
            found = _compiled(pattern).search(self.unread, partial=not has_ended)
            if certain := self._take(found.start() if found else len(self.unread) - has_ended):
                receive(certain)
            if found and not found.partial:
                self._take(len(found[0]))
                return found
            if has_ended:
                raise MalformedError
            yield

    def _take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        if self.recorded is not None:
            self.recorded.append(taken)
        return taken

    def put_back(self, text: str) -> None:
        """Makes the end of the latest match unread again."""
        self.unread = text + self.unread
        if self.recorded:
            self.recorded[-1] = self.recorded[-1].removesuffix(text)

    def forget_recorded(self) -> None:
        if self.recorded:
            self.recorded.clear()
