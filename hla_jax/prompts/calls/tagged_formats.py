"""Calls with a tag around each argument: those of Qwen3.5 and GLM.

A closing tag ends a value only if the format goes on after it, so values may hold the format's own tags.
"""

import functools
import re
from collections.abc import Sequence

from hla_jax.errors import ConfigError, brief
from hla_jax.prompts.calls.argument_grammar import ANY_KEY, Value, arguments_rule
from hla_jax.prompts.calls.call_format import BARE_NAME, BARE_NAME_START, CallFormat, bare_name
from hla_jax.prompts.calls.choice import Signature
from hla_jax.prompts.calls.collector import CallCollector
from hla_jax.prompts.calls.schemas import PYTHON_WORDS
from hla_jax.prompts.lark import Lark, either, literal, not_starting, without
from hla_jax.prompts.scanner import END, PLAIN, SPACE, MalformedError, Match, Parser, Scanner

_OPENER, _CLOSER = "<tool_call>", "</tool_call>"
_IN_TAG = rf"(?:(?![>\n]){PLAIN}){{1,256}}"
_PYTHON_WORD = {literal(word): literal(python) for python, word in PYTHON_WORDS.items()}


def _value_rule(
    lark: Lark, values: Sequence[Value], gap: str, closer: str, banned: Sequence[str] = ()
) -> str:
    """Returns the grammar of a value, the `gap` after it and its closer. Strings hold nothing `banned`."""
    # The lexer never goes back, so a string may not begin as JSON does, and words share its terminal.
    signs = "".join(
        sign for kind, sign in (("array", "\\["), ("object", "{")) if any(v.kind == kind for v in values)
    )
    limits = [without(text) for text in (*banned, closer) if text not in lark.markers]
    limits += [not_starting(f"/[{signs}]/")] * bool(signs)
    is_marker, texts = closer in lark.markers, []
    for kind, expression, _ in (value for value in values if value.is_terminal):
        texts.append(f"({' & '.join([expression, *limits])})" if kind == "string" else expression)
    ending = literal(gap + closer * (not is_marker))
    options = [f"{value.expression} {ending}" for value in values if not value.is_terminal]
    options += [lark.terminal(f"{either(texts)} {ending}")] if texts else []
    return f"{either(options)} {lark.tag(closer) * is_marker}"


def _in_tag(name: str) -> str:
    if not re.fullmatch(_IN_TAG, name):
        raise ConfigError(f"this model's call format cannot write the name {brief(name)} inside a tag")
    return name


def _begin_argument(calls: CallCollector, key: str, was_repaired: bool) -> None:
    if was_repaired and key in calls.keys:  # so the closing tag that was supplied was a wrong guess
        raise MalformedError
    calls.begin_argument(key)


class _ValueReader:
    """Reads one argument's value, and notes whether a closing tag inside it was taken for its text."""

    def __init__(self, scanner: Scanner, calls: CallCollector, closing_tag: str) -> None:
        self._scanner, self._calls, self._closing_tag = scanner, calls, closing_tag
        self._pieces: list[str] = []

    def until(self, pattern: str) -> Parser[Match]:
        return self._scanner.until(pattern, self._write)

    def go_past(self, found: Match) -> None:
        """Takes a match for text after all. Its last character may start the next match."""
        self._write(found[0][:-1])
        self._scanner.put_back(found[0][-1])

    @property
    def has_closing_tag(self) -> bool:
        return bool(re.search(self._scanner.tag(self._closing_tag), "".join(self._pieces)))

    def end(self, found: Match) -> bool:
        """Returns whether the closing tag was left out. If junk followed it, the call is malformed."""
        if found["unclosed"] and self.has_closing_tag:
            raise MalformedError
        self._calls.end_argument()
        return bool(found["unclosed"])

    def _write(self, text: str) -> None:
        self._pieces.append(text)
        self._calls.write_value(text)


class QwenFormat(CallFormat):
    """<function=name><parameter=key>value</parameter></function>, with a line for each part."""

    opener, signature, start = _OPENER, "<function=", SPACE + "<function="

    def read(self, scanner: Scanner, calls: CallCollector) -> Parser[None]:
        end_function, closer, tag = map(scanner.tag, ("</function>", _CLOSER, "</parameter>"))
        parameter = rf"<parameter=(?P<key>{_IN_TAG})(?:>(?:(?P<line>\n)|(?=[^\n]))|(?P<line>\n))"
        ending = f"{end_function}{SPACE}(?:{closer}|(?P<second><function=))"
        following = f"{SPACE}(?:{parameter}|{ending}|{closer})"
        next_call = rf"(?P<next_call>{scanner.tag(_OPENER)}{SPACE}<function=)"
        calls.begin((yield from scanner.expect(f"{SPACE}<function=({_IN_TAG})>"))[1])
        found, was_repaired = (yield from scanner.expect(following)), False
        while key := found["key"]:
            _begin_argument(calls, key, was_repaired)
            closing = rf"(?:\n{tag}|{tag}(?=\n|{end_function}))" if found["line"] else rf"\n?{tag}"
            newline = r"\n" if found["line"] else r"\n?"
            unclosed = rf"(?P<unclosed>{newline}{parameter}|\n?{end_function}{SPACE}{closer})"
            end_of_value = f"{closing}{following}|{unclosed}|{next_call}"
            value = _ValueReader(scanner, calls, "</parameter>")
            while self._is_text(found := (yield from value.until(end_of_value)), value, calls):
                value.go_past(found)
            if found["next_call"]:
                scanner.put_back(found[0])
                raise MalformedError
            was_repaired |= value.end(found)
        if found["second"]:
            raise MalformedError
        calls.end()

    def _is_text(self, found: Match, value: _ValueReader, calls: CallCollector) -> bool:
        """Where </parameter> is missing, only a key that the schema declares starts another argument."""
        if found["next_call"]:
            return not value.has_closing_tag
        key = found["unclosed"] and found["key"]
        return bool(key) and (key in calls.keys or not calls.schemas.declares(key))

    def call_rule(self, lark: Lark, tools: Sequence[Signature]) -> str:
        write = functools.partial(self._argument_rule, lark)
        calls = (
            literal(f"\n<function={_in_tag(t.name)}>\n") + f" {arguments_rule(lark, t, write)}" for t in tools
        )
        return f'{lark.tag(_OPENER)} {either(calls)} {lark.tag("</function>")} "\\n" {lark.tag(_CLOSER)}'

    def _argument_rule(self, lark: Lark, key: str | None, values: Sequence[Value]) -> str:
        opening = f'"<parameter=" {ANY_KEY if key is None else literal(_in_tag(key))} ">\\n"'
        words = [
            v._replace(expression=_PYTHON_WORD[v.expression]) for v in values if v.expression in _PYTHON_WORD
        ]
        value = _value_rule(lark, [*values, *words], "\n", "</parameter>", ["<parameter="])
        return f'{lark.terminal(opening)} {value} "\\n"'


class GlmFormat(CallFormat):
    """name<arg_key>key</arg_key><arg_value>value</arg_value>."""

    opener, signature, start = _OPENER, "<arg_key>", BARE_NAME_START

    def read(self, scanner: Scanner, calls: CallCollector) -> Parser[None]:
        key, end_key, value, end_value = (
            scanner.tag(f"<{x}>") for x in ("arg_key", "/arg_key", "arg_value", "/arg_value")
        )
        argument, closer = f"{key}(?P<key>{PLAIN}{{0,256}}?){end_key}{SPACE}{value}", scanner.tag(_CLOSER)
        following = f"{SPACE}(?:{argument}|{closer})"
        unclosed = f"(?P<unclosed>{argument}|{closer}(?={SPACE}(?:{scanner.tag(_OPENER)}|{END})))"
        found = yield from scanner.expect(f"{SPACE}{BARE_NAME}{following}")
        calls.begin(bare_name(found[1], calls))
        was_repaired = False
        while found["key"] is not None:
            _begin_argument(calls, found["key"], was_repaired)
            reader = _ValueReader(scanner, calls, "</arg_value>")
            found = yield from reader.until(f"{end_value}{following}|{unclosed}")
            was_repaired |= reader.end(found)
        calls.end()

    def call_rule(self, lark: Lark, tools: Sequence[Signature]) -> str:
        write = functools.partial(self._argument_rule, lark)
        calls = (f"{literal(tool.name)} {arguments_rule(lark, tool, write)}" for tool in tools)
        return f"{lark.tag(_OPENER)} {either(calls)} {lark.tag(_CLOSER)}"

    def _argument_rule(self, lark: Lark, key: str | None, values: Sequence[Value]) -> str:
        name = f"{lark.tag('<arg_key>')} {ANY_KEY if key is None else literal(key)} {lark.tag('</arg_key>')}"
        return (
            f"{name} {lark.tag('<arg_value>')} {_value_rule(lark, values, '', '</arg_value>', ['<arg_key>'])}"
        )
