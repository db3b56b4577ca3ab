"""Tool calls: OpenAI's form, and the dialects in which models write one."""

import json
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hla_jax.prompts.vocabulary import Marker

Tools = Sequence[Mapping[str, Any]]
Arguments = list[tuple[str, str]]

_KIMI_ARGUMENTS = "<|tool_call_argument_begin|>"
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_BREAK = "\ufdd0"  # a Unicode noncharacter, so no text has it


def tool_call(name: str, arguments: str, call_id: str | None = None) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    return {"id": call_id or f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def json_or_text(text: str) -> Any:
    """Parses JSON, or returns the text if it is not JSON. NaN and infinity are not JSON."""
    try:
        json.dumps(value := json.loads(text), allow_nan=False)
    except (ValueError, RecursionError):
        return text
    return value


def as_text(pieces: Sequence[str]) -> str:
    """Joins pieces of ordinary text, breaking any that spells a marker so that `read_call` ignores it."""
    return "".join(piece[0] + _BREAK + piece[1:] if isinstance(piece, Marker) else piece for piece in pieces)


def read_call(body: str, tools: Tools) -> dict[str, Any] | None:
    """Parses the text between a call's markers. Returns None unless all of it is in a known dialect."""
    body = body.strip()
    if isinstance(parsed := json_or_text(_remove_breaks(body)), dict):
        name, arguments = parsed.get("name"), parsed.get("arguments", parsed.get("parameters", {}))
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return tool_call(name, written) if isinstance(name, str) and name else None
    call_id, is_kimi, arguments = (part.strip() for part in body.partition(_KIMI_ARGUMENTS))
    if is_kimi:  # the id is kept, since Kimi's template renders it again
        name = re.sub(r"^functions\.|:\d+$", "", call_id)
        return tool_call(name, _remove_breaks(arguments), call_id) if name else None
    if call := _parse_qwen(body) or _parse_glm(body):
        name, pairs = call
        values = {key: _typed(_remove_breaks(text), _declared_types(tools, name, key)) for key, text in pairs}
        return tool_call(name, json.dumps(values, ensure_ascii=False))
    return None


def _remove_breaks(text: str) -> str:
    return text.replace(_BREAK, "")


def _parse_qwen(body: str) -> tuple[str, Arguments] | None:
    call = re.fullmatch(r"<function=([^>\n]+)>(.*)</function>", body, re.S)
    if not call or re.search(r"</function>\s*<function=", body):
        return None
    if not (inner := call[2].strip()):
        return call[1], []
    if not (inner.startswith("<parameter=") and inner.endswith("</parameter>")):
        return None
    inner = inner.removeprefix("<parameter=").removesuffix("</parameter>")
    pairs = (part.partition(">")[::2] for part in re.split(r"</parameter>\s*<parameter=", inner))
    return call[1], [(key, value.removeprefix("\n").removesuffix("\n")) for key, value in pairs]


def _parse_glm(body: str) -> tuple[str, Arguments] | None:
    name, *parts = (part.strip() for part in body.split("<arg_key>"))
    pairs = []
    for key, _, rest in (part.partition("</arg_key>") for part in parts):
        if not (value := re.fullmatch(r"\s*<arg_value>(.*)</arg_value>", rest, re.S)):
            return None
        pairs.append((key, value[1]))
    return (name, pairs) if re.fullmatch(r"[\w.:-]+", name) else None


def _declared_types(tools: Tools, name: str, key: str) -> list[Any]:
    functions = (tool.get("function", tool) for tool in tools)
    function = next((each for each in functions if _at(each, "name") == name), None)
    root = _at(function, "parameters")
    return list(_types(_at(root, "properties", key), root, depth=4, seen=set()))


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _types(schema: Any, root: Any, depth: int, seen: set[tuple[int, int]]) -> Iterator[Any]:
    if (id(schema), depth) in seen:  # or references could multiply at each level
        return
    seen.add((id(schema), depth))

    def listed(key: str) -> list[Any]:
        return value if isinstance(value := _at(schema, key), list) else [] if value is None else [value]

    yield from listed("type")
    yield from ("string" for value in (*listed("enum"), *listed("const")) if isinstance(value, str))
    referred = [_at(root, *str(path).split("/")[1:]) for path in listed("$ref")]
    for choice in (*listed("anyOf"), *listed("oneOf"), *listed("allOf"), *referred) if depth else ():
        yield from _types(choice, root, depth - 1, seen)


def _typed(text: str, kinds: list[Any]) -> Any:
    """Parses an argument. These dialects do not quote strings, so only the schema tells "1" from 1."""
    value = _PYTHON_WORDS.get(text.strip(), json_or_text(text))
    return text if "string" in kinds and not (value is None and "null" in kinds) else value
