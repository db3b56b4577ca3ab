"""Tool calls: OpenAI's form, and the dialects in which models write one."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

_KIMI = re.compile(r"((?:functions\.)?(\S+?)(?::\d+)?)\s*<\|tool_call_argument_begin\|>(.*)", re.S)
# A whole call with its name and body, and one argument with its key and value: Qwen3.5's, then GLM's.
_TAGGED = (
    (r"<function=([^>\n]+)>(.*)</function>", r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>"),
    (r"([\w.:-]+)\s*(<arg_key>.*|)", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def tool_call(name: str, arguments: str, call_id: str | None = None) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    return {"id": call_id or f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def read_call(body: str, tools: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
    """From what stands between a call's markers. None if it is in no dialect that we know."""
    body = body.strip()
    if isinstance(parsed := json_or_text(body), dict):
        name, arguments = parsed.get("name"), parsed.get("arguments", {})
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return tool_call(name, written) if isinstance(name, str) and name else None
    if kimi := _KIMI.fullmatch(body):
        return tool_call(kimi[2], kimi[3].strip(), call_id=kimi[1])  # its template writes the id back
    for whole, argument in _TAGGED:
        if call := re.fullmatch(whole, body, re.S):
            pairs = re.findall(argument, call[2], re.S)
            values = {key: _typed(text, _declared_type(tools, call[1], key)) for key, text in pairs}
            return tool_call(call[1], json.dumps(values, ensure_ascii=False))
    return None


def _declared_type(tools: Sequence[Mapping[str, Any]], name: str, key: str) -> Any:
    functions = (tool.get("function", tool) for tool in tools)
    found: Any = next(
        (each for each in functions if isinstance(each, Mapping) and each.get("name") == name), None
    )
    for step in ("parameters", "properties", key):
        found = found.get(step) if isinstance(found, Mapping) else None
    choices = [found, *found.get("anyOf", ())] if isinstance(found, Mapping) else []
    kinds = [choice.get("type") for choice in choices if isinstance(choice, Mapping)]
    return [each for kind in kinds for each in (kind if isinstance(kind, list) else [kind])]


def _typed(text: str, kinds: list[Any]) -> Any:
    """These dialects write strings bare, so only the tool's schema tells "1" from 1."""
    value = _PYTHON_WORDS.get(text.strip(), json_or_text(text))
    return text if "string" in kinds and not (value is None and "null" in kinds) else value
