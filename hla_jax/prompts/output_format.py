"""The form that an answer must have: a JSON schema, a regular expression, choices or a grammar."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from llguidance.gbnf_to_lark import any_to_lark

from hla_jax.errors import ConfigError, PromptError, brief
from hla_jax.prompts.lark import Lark, either, literal, pattern

MAX_CHARACTERS, MAX_SCHEMA_DEPTH = 200_000, 64
# Of tools, and of optional keys. With many more, llguidance gives up in the middle of a reply.
MAX_ALTERNATIVES = 400
MAX_REGEX_CHARACTERS = 8192  # the time to compile one can grow with the square of its length
_BOM = "\ufeff"  # which a file's text keeps, if it is read as plain UTF-8


class OutputFormat(NamedTuple):
    """At most one of the first four fields is set. With none, the answer is free."""

    json_schema: Any = None
    regex: Any = None
    choices: Any = None
    grammar: Any = None
    lenient: bool = False  # whether schema keywords that cannot be enforced are ignored, and not refused

    @property
    def given(self) -> list[str]:
        return [name for name, value in zip(self._fields[:4], self, strict=False) if value is not None]

    def rule(self, lark: Lark) -> str:
        if len(self.given) > 1:
            raise ConfigError(f"{' and '.join(self.given)} cannot be combined; give one")
        if self.json_schema is not None:
            return lark.json(checked_schema(self.json_schema, "json_schema"), self.lenient)
        if self.regex is not None:
            return lark.terminal(
                pattern(_checked_text(self.regex, "regex", MAX_REGEX_CHARACTERS), use_ascii="d")
            )
        if self.grammar is not None:
            return lark.subgrammar(_as_lark(_checked_text(self.grammar, "grammar").removeprefix(_BOM)))
        is_list = isinstance(self.choices, list | tuple) and self.choices
        if not is_list or not all(isinstance(each, str) for each in self.choices):
            raise ConfigError(f"choices must be a list of at least one string, not {brief(self.choices)}")
        _require_size(len(self.choices) + sum(map(len, self.choices)), "choices")
        return lark.terminal(either(map(literal, self.choices)))


FREE = OutputFormat()


def checked_schema(schema: Any, name: str) -> dict[str, Any]:
    """Returns a schema as plain data. It may be given as a dict, as JSON text or as a pydantic class."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False, default=dict)
        _require_size(len(text), name)
        json.dumps(plain := json.loads(text.removeprefix(_BOM)), allow_nan=False)
    except ConfigError:
        raise
    except (TypeError, ValueError, RecursionError) as cause:
        raise ConfigError(f"{name} is not a JSON schema: {cause}") from None
    if not isinstance(plain := {} if plain is True else plain, dict):
        raise ConfigError(f"{name} must be a JSON schema or a pydantic class, not {brief(schema)}")
    level: list[Any] = [plain]
    for _ in range(MAX_SCHEMA_DEPTH):
        for each in level:
            if isinstance(each, dict):
                _require_small_keywords(each, name)
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in members for item in items if isinstance(item, dict | list)]
    if level:
        raise ConfigError(f"{name} is nested past the limit of {MAX_SCHEMA_DEPTH} levels")
    return plain


class ResponseFormat(NamedTuple):
    """OpenAI's `response_format`."""

    kind: str = "text"  # or "json_object" or "json_schema"
    output: OutputFormat = FREE

    @classmethod
    def read(cls, given: Any) -> "ResponseFormat":
        """Reads OpenAI's dict, its type alone, or a pydantic class."""
        if isinstance(given, type):
            return cls("json_schema", OutputFormat(checked_schema(given, "response_format")))
        kind = given.get("type") if isinstance(given, Mapping) else given
        if given is None or kind == "text":
            return cls()
        if kind == "json_object":
            return cls(kind, OutputFormat({"type": "object"}))
        described = given.get("json_schema") if isinstance(given, Mapping) else None
        if kind != "json_schema" or not isinstance(described, Mapping):
            raise PromptError(
                "response_format must be text, json_object, json_schema with a schema, or a pydantic class, "
                f"not {brief(given)}"
            )
        schema = checked_schema(described.get("schema", described), "the schema of response_format")
        return cls(kind, OutputFormat(schema, lenient=described.get("strict") is False))


def _require_small_keywords(schema: Mapping[str, Any], name: str) -> None:
    if isinstance(searched := schema.get("pattern"), str):
        _require_size(len(searched), f"a pattern in {name}", MAX_REGEX_CHARACTERS)
    properties, required = schema.get("properties"), schema.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        optional = len(properties.keys() - map(str, required))
        if optional > MAX_ALTERNATIVES:
            raise ConfigError(
                f"an object in {name} has {optional:,} optional keys, past the limit of {MAX_ALTERNATIVES}"
            )


def _as_lark(grammar: str) -> str:
    if re.search(r"(?m)^\s*[?!]?start\s*:(?!:)", grammar):  # the converter knows only a plain `start:`
        return grammar
    try:
        return any_to_lark(grammar)
    except Exception as cause:  # the converter raises nothing narrower
        raise ConfigError(f"grammar is neither Lark nor GBNF: {str(cause)[:300]}") from None


def _checked_text(text: Any, name: str, limit: int = MAX_CHARACTERS) -> str:
    if not isinstance(text, str) or not text:
        raise ConfigError(f"{name} must be a string that is not empty, not {brief(text)}")
    _require_size(len(text), name, limit)
    return text


def _require_size(characters: int, name: str, limit: int = MAX_CHARACTERS) -> None:
    if characters > limit:
        raise ConfigError(f"{name} has {characters:,} characters, past the limit of {limit:,}")
