"""Twenty varied JSON schemas of objects, which serve as answers and as tools' parameters."""

import datetime
import enum
from typing import Literal

import jsonschema
import pydantic

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
SHORT = TEXT | {"maxLength": 12}


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


class Unit(enum.Enum):
    CELSIUS, KELVIN = "°C", "K"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    barks: bool


class Owner(pydantic.BaseModel):
    name: str | None = pydantic.Field(max_length=10)
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    unit: Unit = Unit.KELVIN
    since: datetime.date


SCHEMAS = {
    "plain": record(name=TEXT, age=WHOLE),
    "optional": record(["b"], a=SHORT, b={"type": "boolean"}, c={"type": "null"}),
    "no keys": record(),
    "numbers": record(x={"type": "number"}, y={"type": "number", "minimum": -1.5, "exclusiveMaximum": 2}),
    "multiples": record(n=WHOLE | {"minimum": 10, "maximum": 500, "multipleOf": 5}),
    "enums": record(
        a={"enum": ["1", "é", "two words", ""]}, b={"enum": [1, None, "x", True]}, c={"const": [1]}
    ),
    "lengths": record(code=TEXT | {"minLength": 2, "maxLength": 4}),
    "patterns": record(a=TEXT | {"pattern": r"^[A-Z]{2}-\d{3}$"}, b=SHORT | {"pattern": "^x/|y$"}),
    "formats": record(
        day=TEXT | {"format": "date"}, id=TEXT | {"format": "uuid"}, at=TEXT | {"format": "ipv4"}
    ),
    "arrays": record(tags={"type": "array", "items": SHORT, "minItems": 1, "maxItems": 3}),
    "tuple": record(pair={"type": "array", "prefixItems": [WHOLE, SHORT], "items": False, "minItems": 2}),
    "nested": record(a=record(b=record(c={"type": "array", "items": record(d=WHOLE), "maxItems": 2}))),
    "nullable": record(a={"type": ["string", "null"], "maxLength": 5}, b={"type": ["integer", "null"]}),
    "string or list": record(a={"anyOf": [SHORT, {"type": "array", "items": WHOLE, "maxItems": 2}]}),
    "string or number": record(a={"anyOf": [TEXT | {"pattern": "^[0-9]$"}, WHOLE | {"minimum": 5}]}),
    "recursive": record(["n"], n=WHOLE, next={"$ref": "#"}),
    "all of": record(a={"allOf": [WHOLE | {"minimum": 3}, {"maximum": 7}]}, b={"$ref": "#/properties/a"}),
    "either form": {"type": "object", "anyOf": [record(city=SHORT), record(lat=WHOLE, lon=WHOLE)]},
    "map": {"type": "object", "additionalProperties": {"type": "boolean"}},
    "pydantic": Owner.model_json_schema(),
}


def validate(value, schema):
    jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(value)
