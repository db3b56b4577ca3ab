"""Typed reading of a config.json, with errors that name the field."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from hla_jax.errors import ConfigError, is_integer, is_number

REQUIRED: Any = object()


class Fields:
    """Reads the fields of one JSON object. Letter case does not matter, and null counts as absent."""

    def __init__(self, values: Mapping[str, Any], file: str, prefix: str = "") -> None:
        self._values = {key.strip().lower(): value for key, value in values.items() if value is not None}
        self._mentioned = {key.strip().lower() for key in values}
        self._file, self._prefix = file, prefix

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    @property
    def is_empty(self) -> bool:
        return not self._values

    def replacing(self, **values: Any) -> "Fields":
        return self._like(dict.fromkeys(self._mentioned) | self._values | values, self._prefix)

    def _like(self, values: Mapping[str, Any], prefix: str) -> "Fields":
        """Makes a reader of the same kind. `hla inspect` overrides this, to note what is read."""
        return Fields(values, self._file, prefix)

    def mentions(self, key: str) -> bool:
        """Whether the key is present, even as null."""
        return key in self._mentioned

    def first_of(self, *keys: str) -> str:
        """Returns the first of a field's spellings that is present, or else the first given."""
        return next((key for key in keys if key in self), keys[0])

    def refuse(self, key: str, reason: str) -> NoReturn:
        value = json.dumps(self._values[key])[:120] if key in self else "missing"
        raise ConfigError(f"{self._file}: {self._prefix}{key} is {value}, but {reason}")

    def _get(self, key: str, default: Any, fits: Any, wanted: str) -> Any:
        if key not in self and default is not REQUIRED:
            return default
        if key not in self or not fits(self._values[key]):
            self.refuse(key, f"it must be {wanted}")
        return self._values[key]

    def value(self, key: str) -> Any:
        """Returns a field as it is, for the caller to check."""
        return self._get(key, REQUIRED, lambda value: True, "present")

    def integer(self, key: str, default: Any = REQUIRED, least: int = 1, most: int = 2**31 - 1) -> Any:
        def fits(value: Any) -> bool:
            return is_number(value) and value == int(value) and least <= value <= most

        value = self._get(key, default, fits, f"a whole number from {least} to {most:,}")
        return value if value is None else int(value)

    def number(self, key: str, default: Any = REQUIRED, sign: int = 1) -> Any:
        wanted = "a positive number" if sign > 0 else "a negative number"
        value = self._get(key, default, lambda value: is_number(value) and value * sign > 0, wanted)
        return value if value is None else float(value)

    def flag(self, key: str, default: bool) -> bool:
        return self._get(key, default, lambda value: isinstance(value, bool), "true or false")

    def choice(self, key: str, *implemented: Any, default: Any = REQUIRED) -> Any:
        """Returns the field's value, which must be one of `implemented`."""
        if key not in self and default is not REQUIRED:
            return default
        value = _folded(self._values.get(key))
        if value not in implemented:
            self.refuse(key, f"hla-jax implements only {' or '.join(map(json.dumps, implemented))}")
        return value

    def expect(self, **implemented: Any) -> None:
        """Requires each field to be absent or to have the given value."""
        for key, value in implemented.items():
            self.choice(key, value, default=value)

    def expect_only(self, *known: str) -> None:
        """Refuses unknown settings that are not false. Use it where any setting could change the output."""
        for key, value in self._values.items():
            if key not in known and value is not False:
                self.refuse(key, "hla-jax does not implement that setting")

    def integers(self, key: str, default: Any = REQUIRED, least: int = 0, most: int = 2**31 - 1) -> list[int]:
        """Reads a list of integers, or a single one as a list."""

        def fits(value: Any) -> bool:
            return all(is_integer(n) and least <= n <= most for n in _listed(value))

        return _listed(self._get(key, default, fits, f"whole numbers from {least} to {most:,}"))

    def texts(self, key: str, default: Any = REQUIRED) -> list[str]:
        """Reads a list of strings, or a single one as a list."""

        def fits(value: Any) -> bool:
            return all(isinstance(text, str) and text for text in _listed(value))

        return _listed(self._get(key, default, fits, "text"))

    def colour(self, key: str, default: tuple[float, ...], positive: bool = False) -> tuple[float, ...]:
        """Reads a number each for red, green and blue, or one for all three."""

        def fits(value: Any) -> bool:
            numbers = _listed(value)
            return len(numbers) in (1, 3) and all(is_number(n) and (n > 0 or not positive) for n in numbers)

        wanted = "three positive numbers" if positive else "three numbers"
        return tuple(3 * _listed(self._get(key, list(default), fits, wanted)))[:3]

    def choices(self, key: str, count: int, *implemented: str) -> list[str]:
        def fits(value: Any) -> bool:
            return len(_listed(value)) == count and all(_folded(v) in implemented for v in _listed(value))

        wanted = f"a list of {count} entries, each {' or '.join(implemented)}"
        return [_folded(value) for value in _listed(self._get(key, REQUIRED, fits, wanted))]

    def section(self, key: str, required: bool = False) -> "Fields":
        default = REQUIRED if required else {}
        values = self._get(key, default, lambda value: isinstance(value, dict), "an object")
        return self._like(values, f"{self._prefix}{key}.")

    def sections(self) -> list["Fields"]:
        return [self.section(key) for key in self._values]


def _folded(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
