"""Rewrites a JSON schema into one that llguidance enforces as Python and pydantic read it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

# pydantic's formats for paths, bytes and secrets, which say nothing about a string's text.
FREE_FORMATS = "path", "file-path", "directory-path", "binary", "password"
# llguidance alone admits the year 0, 29 February in any year, and a 60th second at any time of day.
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)"
_DATE = f"({_YEAR}-((0[13-9]|1[0-2])-[0-9]{{2}}|02-([01][0-9]|2[0-8]))|{_LEAP_YEAR}-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5].*"
_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}.{_TIME}$"}
_UUIDS = {f"uuid{version}": f"^.{{14}}{version}.{{4}}[89ab]" for version in "1345678"}
# llguidance alone admits a range's end nearer to zero, such as 0 in (0, 0.5]. The far end is left as it is,
# since under a maximum of 0.9999 llguidance would take 0.90, but not 0.9.
_INCLUSIVE = {"exclusiveMinimum": ("minimum", 1), "exclusiveMaximum": ("maximum", -1)}
_MARGIN_ULPS = 4  # llguidance reads a float's last bit inexactly
_MIN_MARGIN = 1e-50  # a grammar spells out each digit of a bound
_NO_LIMITS = {"propertyNames": ({"type": "string"}, {}, True), "uniqueItems": (False,)}
_DATA = "const", "enum", "default", "examples"
_NAMED_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"


def map_schemas(change: Callable[[dict[str, Any]], dict[str, Any]], schema: Any) -> Any:
    """Applies `change` to a copy of each schema within this one, but not to data such as a `const`."""
    if isinstance(schema, list | tuple):
        return [map_schemas(change, each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, Mapping):
            copy[keyword] = {name: map_schemas(change, each) for name, each in value.items()}
        else:
            copy[keyword] = value if keyword in _DATA else map_schemas(change, value)
    return change(copy)


def limits_nothing(keyword: str, value: Any) -> bool:
    """Whether every value passes this keyword, as with the `propertyNames` that Zod gives a record."""
    return value in (FREE_FORMATS if keyword == "format" else _NO_LIMITS.get(keyword, ()))


def enforceable(schema: dict[str, Any]) -> dict[str, Any]:
    """Drops the keywords of one schema that limit nothing, and adds what llguidance would not enforce."""
    kept = {keyword: value for keyword, value in schema.items() if not limits_nothing(keyword, value)}
    added: list[Any] = []
    if pattern := (_PATTERNS | _UUIDS).get(name := str(kept.get("format"))):
        added.append({"pattern": pattern})
        kept["format"] = "uuid" if name in _UUIDS else name
    for exclusive, (inclusive, side) in _INCLUSIVE.items():
        bound: Any = kept.get(exclusive)
        if type(bound) in (int, float) and 0 <= side * bound < 2**48 and kept.get("type") != "integer":
            added.append({inclusive: bound + side * max(_MARGIN_ULPS * math.ulp(bound), _MIN_MARGIN)})
    if kept.get("not") == {}:  # which Zod writes for `undefined`
        added.append(False)
        del kept["not"]
    if added and isinstance(kept.get("allOf", []), list):
        kept["allOf"] = [*kept.get("allOf", []), *added]
    return kept
