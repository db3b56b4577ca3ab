"""Narrows JSON Schema's formats for dates and times to the values that Python and pydantic can read.

llguidance alone admits the year 0, 29 February in any year, and a 60th second at any time of day.
"""

from collections.abc import Mapping
from typing import Any

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)"
_DATE = f"({_YEAR}-((0[13-9]|1[0-2])-[0-9]{{2}}|02-([01][0-9]|2[0-8]))|{_LEAP_YEAR}-02-29)"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5].*"
_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}.{_TIME}$"}
_DATA = "const", "enum", "default", "examples"
_NAMED_SCHEMAS = "properties", "patternProperties", "$defs", "definitions"


def with_exact_formats(schema: Any) -> Any:
    """Returns a copy of the schema in which each such format also has a pattern."""
    if isinstance(schema, list):
        return list(map(with_exact_formats, schema))
    if not isinstance(schema, Mapping):
        return schema
    exact: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword in _NAMED_SCHEMAS and isinstance(value, Mapping):
            exact[keyword] = {name: with_exact_formats(each) for name, each in value.items()}
        else:
            exact[keyword] = value if keyword in _DATA else with_exact_formats(value)
    if (pattern := _PATTERNS.get(str(schema.get("format")))) and isinstance(exact.get("allOf", []), list):
        exact["allOf"] = [*exact.get("allOf", []), {"pattern": pattern}]
    return exact
