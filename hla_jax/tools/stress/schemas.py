"""Seeded JSON schemas that have few enough values to check a reply by looking it up."""

import json
import random
from typing import Any, NamedTuple

_NAMES = ("key", "count", "colour", "found", "size", "place", "kind", "rank")


class Shape(NamedTuple):
    """An object's schema, and the values that each of its properties may have."""

    schema: dict[str, Any]
    values: dict[str, list[Any]]

    def matches(self, text: str) -> bool:
        try:
            found = json.loads(text)
        except ValueError:
            return False
        if not isinstance(found, dict) or found.keys() != self.values.keys():
            return False
        return all(json.dumps(found[name]) in map(json.dumps, values) for name, values in self.values.items())


def random_shape(rng: random.Random) -> Shape:
    fields = {name: _field(rng) for name in rng.sample(_NAMES, rng.randint(1, 3))}
    properties = {name: schema for name, (schema, _) in fields.items()}
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*fields],
        "additionalProperties": False,
    }
    return Shape(schema, {name: values for name, (_, values) in fields.items()})


def _field(rng: random.Random) -> tuple[dict[str, Any], list[Any]]:
    least, words = rng.randrange(1, 1000), rng.sample(_NAMES, 3)
    choices: list[tuple[dict[str, Any], list[Any]]] = [
        ({"type": "boolean"}, [False, True]),
        ({"type": "integer", "minimum": least, "maximum": least + 99}, [*range(least, least + 100)]),
        ({"enum": words}, words),
        ({"type": "array", "items": {"enum": words}, "maxItems": 1}, [[], *([word] for word in words)]),
    ]
    return rng.choice(choices)
