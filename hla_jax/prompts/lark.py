"""Builds grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import regex_to_lark

from hla_jax.errors import without_surrogates
from hla_jax.prompts.schema_rewrites import enforceable, map_schemas

ANY_TEXT = "/(?s:.*)/"
# The lexer sees at once that nothing lies outside this. For `ANY_TEXT` it searches, up to any `maxLength`.
_ANY_BYTES = r"(~/[^\s\S]/)"
# Unbounded white space would let a model loop on it until it runs out of tokens.
_INDENTED = {"whitespace_pattern": r"\x20|\x0A[\x20\x09]{0,40}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")  # Lark takes no raw DEL


def pattern(regex: str, use_ascii: str = "dw") -> str:
    """Returns the terminal for a regular expression, in which the classes in `use_ascii` are ASCII."""
    return f"/{regex_to_lark(regex, use_ascii)}/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def without(text: str) -> str:
    """Returns the terminal for bytes in which `text` does not occur."""
    return not_starting(f"{ANY_TEXT} {literal(text)}")


def not_starting(terminal: str) -> str:
    """Returns the terminal for bytes that do not begin with a match of `terminal`."""
    return f"~({terminal} {_ANY_BYTES})"


class Lark:
    """Collects a grammar's definitions. Each method returns an expression to use in others."""

    def __init__(self, markers: Mapping[str, int]) -> None:
        self.markers = markers
        self._names: dict[str, str] = {}
        self._subgrammars: list[dict[str, str]] = []

    def rule(self, body: str) -> str:
        return self._names.setdefault(f" {body}", f"rule{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(body, f"TERMINAL{len(self._names)}")

    def tag(self, name: str) -> str:
        """Matches the control token of this name, or its letters if the vocabulary has no such token."""
        return f"<[{self.markers[name]}]>" if name in self.markers else literal(name)

    def json(self, schema: Mapping[str, Any], lenient: bool = False, one_line: bool = False) -> str:
        """Matches JSON that is valid under `schema`. `lenient` ignores keywords that cannot be enforced."""
        options = (_ONE_LINE if one_line else _INDENTED) | {"lenient": lenient}
        exact = map_schemas(enforceable, schema)
        return self.rule(f"%json {json.dumps(exact | {'x-guidance': options}, ensure_ascii=False)}")

    def subgrammar(self, source: str) -> str:
        """Matches a whole Lark grammar, whose names and `%ignore` stay its own."""
        self._subgrammars.append({"name": f"part{len(self._subgrammars)}", "lark_grammar": source})
        return f"@{self._subgrammars[-1]['name']}"

    def definition(self, start: str) -> str:
        # Without forcing, the model spells fixed text in the tokens that it learnt, which a template may
        # have tokenised in pieces.
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}"]
        lines += (f"{name}: {body}" for body, name in self._names.items())
        grammars = [{"lark_grammar": "\n".join(lines)}, *self._subgrammars]
        return without_surrogates(json.dumps({"grammars": grammars}, ensure_ascii=False))
