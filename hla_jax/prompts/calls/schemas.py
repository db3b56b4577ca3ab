"""What a tool's JSON schema says about each argument, for formats that write strings without quotes."""

import contextlib
import itertools
import json
import operator
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

from hla_jax.errors import ConfigError
from hla_jax.prompts.schema_rewrites import FREE_FORMATS

Alternative = tuple[Mapping[str, Any], ...]  # schemas that must all hold, without their unions and references

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them
_KINDS = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_ALL_KINDS = "string", "number", "boolean", "null", "array", "object"
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda value, step: not step or Fraction(str(value)) % Fraction(str(step)) == 0,
}
_MAX_STEPS = 2000  # references can multiply at each level, and a reply is parsed on the engine's thread


def kind_of(value: Any) -> str:
    """Returns the name of a value's JSON type."""
    return "null" if value is None else _KINDS.get(type(value), "array")


def is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str, parse_constant=lambda name: int(name))  # NaN is not JSON
    except (ValueError, RecursionError):
        return False
    return True


def listed_values(schema: Mapping[str, Any]) -> Sequence[Any] | None:
    """Returns the values that `const` and `enum` permit, or None if the schema has neither."""
    enum = schema["enum"] if isinstance(schema.get("enum"), list | tuple) else None
    if "const" in schema:
        return [schema["const"]] if enum is None or schema["const"] in enum else []
    return enum


def kinds_in(alternative: Alternative) -> list[str]:
    """Returns the JSON types that an alternative admits. An integer is a "number"."""
    kinds = list(_ALL_KINDS)
    for schema in alternative:
        if named := _types(schema):
            kinds = [kind for kind in kinds if kind in named or (kind == "number" and "integer" in named)]
        if (values := listed_values(schema)) is not None:
            kinds = [kind for kind in kinds if kind in map(kind_of, values)]
    return kinds


def is_quoted(alternative: Alternative) -> bool:
    """Whether a grammar writes this string as JSON, which is the only form in which it enforces `format`."""
    formats = (schema["format"] for schema in alternative if "format" in schema)
    return "string" in kinds_in(alternative) and any(each not in FREE_FORMATS for each in formats)


class ArgumentSchemas:
    """Takes any value as a tool's `parameters`, since they are checked only if a grammar enforces them."""

    def __init__(self, parameters: Any) -> None:
        self.root = parameters
        self._steps = itertools.count()

    def alternatives(self, *schemas: Any) -> list[Alternative]:
        """Returns the ways to satisfy all of `schemas`. It raises `ConfigError` if there are too many."""
        self._steps = itertools.count()
        return self._expand(schemas)

    def of_key(self, key: str) -> list[Alternative]:
        """Returns an argument's alternatives in any form of the call. An unknown argument may be anything."""
        with contextlib.suppress(ConfigError, RecursionError):
            forms = [form for form in self.alternatives(self.root) if key in declared_keys(form)]
            return [each for form in forms for each in self._expand(member_schemas(form, key))] or [()]
        return [()]

    def declares(self, key: str) -> bool:
        with contextlib.suppress(ConfigError, RecursionError):
            return any(key in declared_keys(form) for form in self.alternatives(self.root))
        return False

    def is_plain_string(self, key: str, kind: str | None = None) -> bool:
        """Whether an argument's text is its value, whatever that text is."""
        options = self.of_key(key)
        is_string = kind == "string" if kind else all(kinds_in(each) == ["string"] for each in options)
        return is_string and not any(map(is_quoted, options))

    def as_json(self, key: str, text: str, kind: str | None = None) -> str:
        """Returns an argument's JSON. Only `kind`, or the schema and the value, tell "1" from 1."""
        options, as_string = self.of_key(key), json.dumps(text, ensure_ascii=False)
        if not is_json(written := PYTHON_WORDS.get(text.strip(), text.strip())):
            return as_string
        if written.startswith('"') and any(map(is_quoted, options)):
            return written
        if kind or not any("string" in kinds_in(each) for each in options):
            return as_string if kind == "string" else written
        try:
            value = json.loads(written)
            fits = text == text.strip() and not isinstance(value, str) and self.fits(value, options)
        except (ValueError, RecursionError):  # too many digits, or too much to check
            kind = {"[": "array", "{": "object"}.get(written[0])
            fits = any(kind in kinds_in(each) for each in options)
        return written if fits else as_string

    def _expand(self, schemas: Sequence[Any]) -> list[Alternative]:
        found: list[Alternative] = [()]
        for schema in schemas:
            for options in self._factors(schema):
                if next(self._steps) > _MAX_STEPS or len(found) * len(options) > _MAX_STEPS:
                    raise ConfigError(
                        "a tool's parameters have too many alternatives, or refer to themselves"
                    )
                found = [left + right for left in found for right in options]
        return found

    def _factors(self, schema: Any) -> Iterator[list[Alternative]]:
        is_never = schema is False or (isinstance(schema, Mapping) and schema.get("not") == {})
        yield [] if is_never else [(schema,)] if isinstance(schema, Mapping) else [()]
        if isinstance(schema, Mapping):
            if isinstance(reference := schema.get("$ref"), str):
                yield self._expand([self._resolve(reference)])
            for keyword in ("allOf", "anyOf", "oneOf"):
                if isinstance(parts := schema.get(keyword), list | tuple):
                    choices = [parts] if keyword == "allOf" else [[part] for part in parts]
                    yield [each for choice in choices for each in self._expand(choice)]

    def _resolve(self, reference: str) -> Any:
        value = self.root
        for step in urllib.parse.unquote(reference).split("/")[1:]:
            members = {str(nth): each for nth, each in enumerate(value)} if isinstance(value, list) else value
            key = step.replace("~1", "/").replace("~0", "~")
            value = members.get(key) if isinstance(members, Mapping) else None
        return value

    def fits(self, value: Any, options: list[Alternative]) -> bool:
        """Checks a number or a word exactly, and an array or object by the types in it."""
        return any(
            kind_of(value) in kinds_in(option) and all(self._fits_one(value, schema) for schema in option)
            for option in options
        )

    def _fits_one(self, value: Any, schema: Mapping[str, Any]) -> bool:
        values = listed_values(schema)
        if values is not None and (value, kind_of(value)) not in [(each, kind_of(each)) for each in values]:
            return False
        if kind_of(value) == "number":
            limits = ((holds, schema.get(name)) for name, holds in _BOUNDS.items())
            is_whole = not _types(schema) or "number" in _types(schema) or value % 1 == 0
            return is_whole and all(holds(value, at) for holds, at in limits if kind_of(at) == "number")
        if isinstance(value, dict):
            members = [(item, member_schemas((schema,), key)) for key, item in value.items()]
        else:
            is_uniform = isinstance(value, list) and "prefixItems" not in schema
            members = [(item, [schema.get("items")]) for item in value] if is_uniform else []
        return all(self.fits(item, self._expand(schemas)) for item, schemas in members)


def declared_keys(form: Alternative) -> list[str]:
    """Returns the keys that an object's schemas name, in the order of their `properties`."""
    groups = (schema.get(name) for name in ("properties", "required") for schema in form)
    keys = (key for group in groups if isinstance(group, Mapping | list | tuple) for key in group)
    return list(dict.fromkeys(key for key in keys if isinstance(key, str)))


def member_schemas(form: Alternative, key: str | None) -> list[Any]:
    """Returns the schemas that an object's member must satisfy. None stands for any undeclared key."""
    schemas = []
    for schema in form:
        properties = schema["properties"] if isinstance(schema.get("properties"), Mapping) else {}
        others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
        schemas.append(properties.get(key, others))
    return schemas


def _types(schema: Mapping[str, Any]) -> Sequence[Any]:
    named = schema.get("type")
    return named if isinstance(named, list | tuple) else [named] if isinstance(named, str) else []
