"""Grammars for a tool's arguments, in formats that write them one by one, and strings without quotes."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hla_jax.errors import ConfigError, brief
from hla_jax.prompts.calls.choice import Signature
from hla_jax.prompts.calls.schemas import (
    Alternative,
    ArgumentSchemas,
    declared_keys,
    is_quoted,
    kinds_in,
    listed_values,
    member_schemas,
)
from hla_jax.prompts.constraints import problem_with
from hla_jax.prompts.lark import ANY_TEXT, Lark, either, literal, pattern
from hla_jax.prompts.schema_rewrites import limits_nothing, map_schemas

ANY_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_WORDS = {"boolean": (True, False), "null": (None,)}
_EXPANDED = "$ref", "allOf", "anyOf", "oneOf"
# These relate one argument to others, or to the whole call.
_UNSUPPORTED = "const", "enum", "patternProperties", "propertyNames", "dependentRequired", "dependentSchemas"


class Value(NamedTuple):
    """One form of an argument's value."""

    kind: str
    expression: str
    is_terminal: bool  # otherwise it is a rule, for JSON


WriteArgument = Callable[[str | None, Sequence[Value]], str]  # given its key, or None for any key


def embedded(schema: Mapping[str, Any], root: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a schema that is built from parts of `root`, with all that their references need."""
    if '"$ref"' not in json.dumps(schema):
        return dict(schema)
    return map_schemas(_moved, schema) | {"$defs": {"root": map_schemas(_moved, root)}}


def _moved(schema: dict[str, Any]) -> dict[str, Any]:
    moved = {k: v for k, v in schema.items() if not (k in ("$id", "$schema") and isinstance(v, str))}
    if isinstance(reference := schema.get("$ref"), str):
        moved["$ref"] = re.sub(r"^#(?=/|$)", "#/$defs/root", reference)
    return moved


def arguments_rule(lark: Lark, tool: Signature, write: WriteArgument) -> str:
    """Returns the rule for a call's arguments, which come in the schema's order."""
    whole = Lark({})  # the rule below has only parts of the schema, so a fault elsewhere would not show
    if problem := problem_with(whole.definition(whole.json(tool.schema, tool.lenient))):
        raise ConfigError(f"the parameters of {brief(tool.name)} cannot be enforced: {problem}")
    try:
        schemas = ArgumentSchemas(tool.schema)
        forms = [form for form in schemas.alternatives(tool.schema) if "object" in kinds_in(form)]
        rules = [rule for form in forms if (rule := _form_rule(lark, tool, form, write))]
    except RecursionError:
        raise ConfigError(
            f"the parameters of {brief(tool.name)} have too long a chain of references"
        ) from None
    if not rules:
        raise ConfigError(f"no arguments satisfy the parameters of {brief(tool.name)}")
    return lark.rule(either(rules))


def _form_rule(lark: Lark, tool: Signature, form: Alternative, write: WriteArgument) -> str | None:
    keys = declared_keys(form)
    required = {key for key in keys if any(key in _list(schema.get("required")) for schema in form)}
    for schema in () if tool.lenient else form:
        too_few = _count(schema, "minProperties", 0) > len(required)
        too_many = _count(schema, "maxProperties", len(keys)) < len(keys) or (
            not keys and "maxProperties" in schema
        )
        names = [name for name in _UNSUPPORTED if name in schema and not limits_nothing(name, schema[name])]
        if names := names + ["minProperties"] * too_few + ["maxProperties"] * too_many:
            raise ConfigError(
                f"this model's call format cannot enforce {names[0]} on the parameters of {brief(tool.name)}"
            )
    if not keys and not any("properties" in schema for schema in form):
        values = _values(lark, tool, member_schemas(form, None))
        return f"{lark.rule(write(None, values))}*" if values else '""'
    parts = []
    for key in keys:
        if values := _values(lark, tool, member_schemas(form, key)):
            parts.append(lark.rule(write(key, values)) + "?" * (key not in required))
        elif key in required:
            return None
    return " ".join(parts) or '""'


def _values(lark: Lark, tool: Signature, schemas: Sequence[Any]) -> list[Value]:
    known, values = ArgumentSchemas(tool.schema), []
    for option in known.alternatives(*schemas):
        for kind in kinds_in(option):
            if kind in _WORDS:
                words = (json.dumps(word) for word in _WORDS[kind] if known.fits(word, [option]))
                values += [Value(kind, literal(word), True) for word in words]
            elif kind == "string" and not is_quoted(option):
                values.append(Value(kind, _string_terminal(lark, option), True))
            else:
                own = [{k: v for k, v in each.items() if k not in _EXPANDED} for each in option]
                schema = embedded({"allOf": [{"type": kind}, *own]}, tool.schema)
                values.append(Value(kind, lark.json(schema, tool.lenient, one_line=True), False))
    return list(dict.fromkeys(values))


def _string_terminal(lark: Lark, option: Alternative) -> str:
    terms = []
    for schema in option:
        if (values := listed_values(schema)) is not None:
            terms.append(either(literal(value) for value in values if isinstance(value, str)))
        if "minLength" in schema or "maxLength" in schema:
            terms.append(f"/(?s:.){{{_count(schema, 'minLength', 0)},{_count(schema, 'maxLength', '')}}}/")
        if isinstance(searched := schema.get("pattern"), str):
            terms.append(pattern(_as_whole_match(searched)))
    return lark.terminal(" & ".join(terms)) if terms else ANY_TEXT


def _as_whole_match(searched: str) -> str:
    """Turns a pattern that JSON Schema searches for into one for the whole string, which admits no more."""
    ends = searched.endswith("$") and len(re.search(r"\\*$", searched[:-1])[0]) % 2 == 0  # type: ignore[index]
    starts, core = searched.startswith("^"), searched.removeprefix("^")
    core = (core[:-1] if ends else core).replace("$|^", "|")
    is_narrow = "|" in core and (starts or ends)  # an anchor may belong to one branch alone
    return (
        "(?s:.*)" * (not starts and not is_narrow) + f"(?:{core})" + "(?s:.*)" * (not ends and not is_narrow)
    )


def _count(schema: Mapping[str, Any], name: str, default: Any) -> Any:
    return int(value) if isinstance(value := schema.get(name), int | float) else default


def _list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list) else ()
