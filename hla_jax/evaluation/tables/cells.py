"""Reads a cell's value as text, as a list or as chat messages."""

import ast
import datetime
import json
import re
import warnings
from typing import Any

from hla_jax.errors import PromptError, brief
from hla_jax.evaluation.tables.json_text import WrittenNumber
from hla_jax.evaluation.tables.records import Unreadable, is_blank

_TOKEN = re.compile(
    r"""
    ,\s*dtype=[^)]*+ | (?:array|np\.\w+)(?=\()  # what NumPy adds, which is dropped
    | (b?'(?:[^'\\]++|\\.)*+' | b?"(?:[^"\\]++|\\.)*+" | [\w.+-]++ | ['"].*+ | \S)
    """,
    re.VERBOSE | re.DOTALL,
)


def text(value: Any, role: str) -> str:
    """Returns a single value as people write it: 417 for 417.0, and a date without its midnight."""
    if isinstance(value, Unreadable):
        raise PromptError(value.reason)
    if isinstance(value, str):
        return str(value)
    if is_blank(value):
        return ""
    if isinstance(value, list | tuple | set | dict | bytes):
        raise PromptError(f"the {role} must be text, not {brief(value)}")
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value)


def description(value: Any) -> str:
    """Returns any value as text, by which rows can be grouped. Binary data has none."""
    if isinstance(value, bytes | Unreadable):
        return ""
    if isinstance(value, list | tuple | dict):
        return json.dumps(_plain(value), ensure_ascii=False, default=description)
    return str(value) if isinstance(value, set) else text(value, "cell").strip()


def literal(value: Any) -> Any:
    """Returns the list or dict that a text spells as JSON, Python or NumPy do, or else the value itself."""
    if not isinstance(value, str) or (spelt := value.strip())[:1] + spelt[-1:] not in ("[]", "{}"):
        return value
    try:
        return json.loads(spelt)
    except (ValueError, RecursionError):
        pass
    tokens: list[str] = []
    for token in filter(None, _TOKEN.findall(spelt)):
        if tokens and tokens[-1] not in "[({,:" and token not in "])},:":
            tokens.append(",")  # NumPy writes ['a' 'b'], which Python would read as ['ab']
        tokens.append("None" if token == "nan" else token)
    if "..." in tokens:
        return value
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            parsed = ast.literal_eval("".join(tokens))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return parsed if isinstance(parsed, list | dict) else value


def split_at_bars(cell: str) -> list[str]:
    """Splits a|b, but neither |x| nor P(A|B)."""
    parts = cell.split("|")
    is_whole = (
        part.strip() and all(part.count(a) == part.count(b) for a, b in ("()", "[]", "{}")) for part in parts
    )
    return parts if all(is_whole) else [cell]


def as_messages(value: Any) -> list[dict[str, Any]] | None:
    """Returns the chat messages that a value is, or None."""
    if isinstance(value, list) and value and all(isinstance(each, dict) and "role" in each for each in value):
        return [_without_nulls(message) for message in _plain(value)]
    return None


def render_messages(messages: list[dict[str, Any]]) -> str:
    def part_text(part: Any) -> str:
        return str(part.get("text", f"<{part.get('type')}>") if isinstance(part, dict) else part)

    def content_text(content: Any) -> str:
        return " ".join(map(part_text, content if isinstance(content, list) else [content]))

    return "\n".join(f"{each.get('role')}: {content_text(each.get('content', ''))}" for each in messages)


def _without_nulls(message: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives every message, and every part, the fields of all the others."""
    kept = {name: value for name, value in message.items() if value is not None}
    if isinstance(parts := kept.get("content"), list):
        kept["content"] = [_without_nulls(part) if isinstance(part, dict) else part for part in parts]
    return kept


def _plain(value: Any) -> Any:
    """Turns the numbers inside a nested value back into numbers."""
    if isinstance(value, dict):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return json.loads(value) if isinstance(value, WrittenNumber) else value
