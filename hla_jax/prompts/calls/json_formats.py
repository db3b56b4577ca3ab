"""Calls whose arguments are JSON: those of Hermes and Qwen3, Llama 3, Mistral and Kimi Linear."""

import hashlib
import json
import re
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from hla_jax.errors import without_surrogates
from hla_jax.prompts.calls.argument_grammar import embedded
from hla_jax.prompts.calls.call_format import BARE_NAME, BARE_NAME_START, CallFormat, bare_name
from hla_jax.prompts.calls.choice import Signature
from hla_jax.prompts.calls.collector import CallCollector, openai_id
from hla_jax.prompts.calls.schemas import is_json
from hla_jax.prompts.lark import Lark, either, literal
from hla_jax.prompts.scanner import MARK, PLAIN, SPACE, MalformedError, Parser, Scanner, markers_as_text

_NAME = rf'"(?:(?![\\"]){PLAIN}|\\.){{1,256}}"'
_HEAD = SPACE.join([r"\{", '"name"', ":", f"({_NAME})", ",", '"(?:arguments|parameters)"', ":", r"(?=\{)"])
_TYPE = "(?:" + SPACE.join(['"type"', ":", '"function"', ",", ")?"])  # which Llama 3 may write first


def _read_string(scanner: Scanner, write: Callable[[str], object]) -> Parser[None]:
    """Reads the rest of a JSON string. Inside it, a control token is text."""
    while (found := (yield from scanner.until(rf'\\{PLAIN}|"', write)))[0] != '"':
        write(found[0])
    write('"')


def read_json(scanner: Scanner, write: Callable[[str], object], start: str = "") -> Parser[str]:
    """Reads an object or an array to its end. `start` stands for an opening that has been read already."""
    pieces, depth = [start], len(start[:1])

    def keep(text: str) -> None:
        pieces.append(text)
        write(text)

    while True:
        sign = (yield from scanner.until(rf'[\[\]{{}}"]|(?={MARK})', keep))[0]
        if not sign:
            raise MalformedError
        keep(sign)
        if sign == '"':
            yield from _read_string(scanner, keep)
        elif (depth := depth + (1 if sign in "[{" else -1)) <= 0:
            break
    if not is_json(text := markers_as_text("".join(pieces))):
        raise MalformedError
    return text


def read_json_call(
    scanner: Scanner, calls: CallCollector, new_id: Callable[[], str] = openai_id, known_only: bool = False
) -> Parser[None]:
    """Reads {"name": ..., "arguments": ...}, and leaves the call open. In that order of keys, it streams."""
    if head := (yield from scanner.accept(_HEAD.replace('"name"', _TYPE + '"name"'))):
        name, arguments = json.loads(head[1]) if is_json(head[1]) else None, None
    else:
        yield from scanner.expect(r"(?=\{)")
        whole = _loaded((yield from read_json(scanner, len)))
        name, arguments = whole.get("name"), whole.get("arguments", whole.get("parameters"))
        if known_only and not (isinstance(arguments, dict) or whole.keys() == {"name"}):
            raise MalformedError
    if not isinstance(name, str) or not name or (known_only and name not in calls.choice.tools):
        raise MalformedError
    calls.begin(without_surrogates(name), new_id)
    if head:
        yield from read_json(scanner, calls.write)
        yield from read_json(scanner, len, start='{"":0')
    elif arguments is not None:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        calls.write(without_surrogates(text))


def _loaded(text: str) -> dict[str, Any]:
    try:
        json.dumps(value := json.loads(text), allow_nan=False)
    except ValueError:  # a number that Python cannot hold
        raise MalformedError from None
    return value


def _call_object(lark: Lark, tools: Sequence[Signature], key: str) -> str:
    """Each call is a schema of its own, so that an answer in JSON can begin in the same way."""
    rules = []
    for name, schema, lenient in tools:
        properties = {"name": {"const": name}, key: {"$ref": "#"}}
        whole = {"type": "object", "properties": properties, "required": [*properties]}
        rules.append(lark.json(embedded(whole | {"additionalProperties": False}, schema), lenient))
    return lark.rule(either(rules))


class HermesFormat(CallFormat):
    """<tool_call>{"name": ..., "arguments": ...}</tool_call>, which Qwen3 uses too."""

    opener = signature = "<tool_call>"
    start = SPACE + r"\{"

    def read(self, scanner: Scanner, calls: CallCollector) -> Parser[None]:
        yield from scanner.expect(SPACE + r"(?=\{)")
        yield from read_json_call(scanner, calls)
        yield from scanner.expect(SPACE + scanner.tag("</tool_call>"))
        calls.end()

    def call_rule(self, lark: Lark, tools: Sequence[Signature]) -> str:
        call = _call_object(lark, tools, "arguments")
        return f'{lark.tag(self.opener)} "\\n"? {call} "\\n"? {lark.tag("</tool_call>")}'


class LlamaFormat(CallFormat):
    """{"name": ..., "parameters": ...} as the whole answer. It serves templates of no known format, too."""

    opener, signature, is_bare = "<|python_tag|>", "", True

    def read(self, scanner: Scanner, calls: CallCollector) -> Parser[None]:
        yield from scanner.expect(rf"{SPACE};?{SPACE}(?=\{{)")
        yield from read_json_call(scanner, calls, known_only=True)
        calls.end()

    def rule(self, lark: Lark, tools: Sequence[Signature], parallel: bool) -> str:
        opener = f"{lark.tag(self.opener)}?" if self.opener in lark.markers else ""
        return f"{opener} {self.call_rule(lark, tools)}"  # the template takes one call in a turn

    def call_rule(self, lark: Lark, tools: Sequence[Signature]) -> str:
        return _call_object(lark, tools, "parameters")


class MistralFormat(CallFormat):
    """[TOOL_CALLS] and a JSON list of calls."""

    opener = signature = "[TOOL_CALLS]"
    start = SPACE + r"\["

    def read(self, scanner: Scanner, calls: CallCollector) -> Parser[None]:
        yield from scanner.expect(rf"{SPACE}\[{SPACE}(?=\{{)")
        while True:
            yield from read_json_call(scanner, calls, self.new_id)
            is_last = (yield from scanner.expect(rf"{SPACE}(?:(\])|,{SPACE}(?=\{{))"))[1]
            calls.end()
            if is_last:
                return
            scanner.forget_recorded()

    def rule(self, lark: Lark, tools: Sequence[Signature], parallel: bool) -> str:
        call = self.call_rule(lark, tools)
        return f'{lark.tag(self.opener)} /\\x20?\\[/ {call} {f"(/, ?/ {call})*" * parallel} "]"'

    def call_rule(self, lark: Lark, tools: Sequence[Signature]) -> str:
        return _call_object(lark, tools, "arguments")

    def new_id(self) -> str:
        return uuid.uuid4().hex[:9]

    def id_for_template(self, given: Any) -> Any:
        """Mistral's templates refuse any id but nine letters and digits."""
        if re.fullmatch("[A-Za-z0-9]{9}", str(given)):
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]


class MistralArgsFormat(MistralFormat):
    """[TOOL_CALLS]name[ARGS]{...} for each call, as in Mistral's later models."""

    signature = "[ARGS]"
    start = BARE_NAME_START

    def read(self, scanner: Scanner, calls: CallCollector) -> Parser[None]:
        call_id = rf"(?:{scanner.tag('[CALL_ID]')}\w{{0,64}})?"
        head = rf"{SPACE}{BARE_NAME}{call_id}(?:{scanner.tag('[ARGS]')})?{SPACE}(?=\{{)"
        calls.begin(bare_name((yield from scanner.expect(head))[1], calls), self.new_id)
        yield from read_json(scanner, calls.write)
        calls.end()

    def rule(self, lark: Lark, tools: Sequence[Signature], parallel: bool) -> str:
        return CallFormat.rule(self, lark, tools, parallel)

    def call_rule(self, lark: Lark, tools: Sequence[Signature]) -> str:
        call_id = f"({lark.tag('[CALL_ID]')} /[A-Za-z0-9]{{9}}/)?" if "[CALL_ID]" in lark.markers else ""
        middle = f"{call_id} {lark.tag('[ARGS]')}"
        calls = (f"{literal(name)} {middle} {lark.json(schema, lenient)}" for name, schema, lenient in tools)
        return f"{lark.tag(self.opener)} {either(calls)}"


class KimiLinearFormat(CallFormat):
    """<|tool_call_begin|>functions.name:0<|tool_call_argument_begin|>{...}<|tool_call_end|>, in a section."""

    opener = signature = "<|tool_call_begin|>"
    section = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    _ARGUMENTS, _CLOSER = "<|tool_call_argument_begin|>", "<|tool_call_end|>"

    def read(self, scanner: Scanner, calls: CallCollector) -> Parser[None]:
        head = f"({PLAIN}{{1,256}}?){scanner.tag(self._ARGUMENTS)}{SPACE}(?=\\S)"
        call_id = (yield from scanner.expect(head))[1].strip()
        if not (name := re.sub(r"^functions\.|:\d+$", "", call_id)):
            raise MalformedError
        calls.begin(name, lambda: call_id)  # the id is kept, since Kimi's template renders it again
        while (yield from scanner.until(f'"|{SPACE}{scanner.tag(self._CLOSER)}', calls.write))[0] == '"':
            calls.write('"')
            yield from _read_string(scanner, calls.write)
        calls.end()

    def call_rule(self, lark: Lark, tools: Sequence[Signature]) -> str:
        calls = (
            f"{literal(f'functions.{name}:')} /[0-9]{{1,4}}/ {lark.tag(self._ARGUMENTS)} "
            + lark.json(schema, lenient)
            for name, schema, lenient in tools
        )
        return f"{lark.tag(self.opener)} {either(calls)} {lark.tag(self._CLOSER)}"
