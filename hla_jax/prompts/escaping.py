"""Escapes a caller's text for a chat template, so that none of it can become a control token.

The characters with which markers begin and end are swapped for rare ones. Whatever spells a marker
in the rendered text was then written by the template, however it cut and joined the caller's text.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from hla_jax.errors import PromptError, brief

# Printable and caseless, so that `string`, `trim` and `lower` leave them as they are.
_STAND_INS = range(0x20000, 0x2A6D7)
# Templates look these up, or compare with them.
_MESSAGE_WORDS = ("messages", "role", "content", "type", "text", "image")
_TOOL_WORDS = ("tools", "tool_calls", "id", "function", "name", "description", "arguments", "parameters")


class MarkerEscaper:
    def __init__(self, markers: Collection[str], everything: Any) -> None:
        """`everything` holds every string that the template will see, and the template's source."""
        taken = set("".join(markers))
        _mapped(everything, lambda text: taken.update(text) or text)  # type: ignore[func-returns-value]
        edges = {letter for marker in markers for letter in (marker[0], marker[-1], "|")}
        signs = {letter for letter in edges if not letter.isalnum() and not letter.isspace()}
        # A marker that begins with a letter is escaped only where it occurs whole: templates compare words.
        words = [marker for marker in markers if marker[0] not in signs]
        # A template may put brackets around a whole string, such as a key of a tool's schema.
        cores = {marker[1:-1] for marker in markers if marker[1:2].strip() and marker[1] not in signs}
        cores -= {"", *_MESSAGE_WORDS, *_TOOL_WORDS}
        swapped = sorted(signs | {word[0] for word in (*words, *cores)})
        self._cores = cores
        free = (letter for letter in map(chr, _STAND_INS) if letter not in taken)
        self._stand_ins = dict(zip(swapped, free, strict=False))
        if len(self._stand_ins) < len(swapped):
            raise PromptError(
                "the conversation holds every character from U+20000 to U+2A6D6; leave some out"
            )
        self._originals = str.maketrans({stand_in: letter for letter, stand_in in self._stand_ins.items()})
        self._pattern = re.compile(
            "|".join([*map(re.escape, signs), *(f"(?={re.escape(w)})." for w in words), "(?!)"]), re.S
        )

    def escape(self, value: Any) -> Any:
        return _mapped(value, self._escape_text)

    def _escape_text(self, text: str) -> str:
        if (core := text.strip()) in self._cores:
            text = text.replace(core[0], self._stand_ins[core[0]], 1)
        return self._pattern.sub(lambda place: self._stand_ins[place[0]], text)

    def unescape(self, value: Any) -> Any:
        return _mapped(value, lambda text: text.translate(self._originals))

    def to_json(
        self,
        value: Any,
        ensure_ascii: bool = False,
        indent: Any = None,
        separators: Any = None,
        sort_keys: bool = False,
    ) -> str:
        style = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
        return self.escape(json.dumps(self.unescape(value), ensure_ascii=ensure_ascii, **style))


def _mapped(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """Copies `value` as plain data with each string changed, so templates never see the caller's objects."""
    if isinstance(value, str):
        return change(value)
    if depth > 100:
        raise PromptError("tools and arguments may be nested at most 100 deep")
    if isinstance(value, Mapping):
        return {
            _mapped(key, change, depth + 1): _mapped(item, change, depth + 1) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_mapped(item, change, depth + 1) for item in value]
    if not isinstance(value, int | float | None):
        raise PromptError(f"{brief(value)} cannot be written as JSON")
    return value
