"""Changes a config.json's settings, which are named by their keys at any depth."""

import contextlib
import copy
import difflib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from hla_jax.errors import ConfigError, brief
from hla_jax.families.fields import Fields
from hla_jax.families.registry import read_fields

Keys = tuple[str, ...]
_log = logging.getLogger("hla_jax")


class Override(NamedTuple):
    name: str
    """As the caller gave it."""
    keys: Keys
    value: Any


class _Recording(Fields):
    """Notes each setting that a family asks for, whether or not the config has it."""

    asked: dict[Keys, None]

    def _like(self, values: Mapping[str, Any], prefix: str) -> "_Recording":
        (made := _Recording(values, self._file, prefix)).asked = self.asked
        return made

    def __contains__(self, key: str) -> bool:
        self.asked[tuple((self._prefix + key).split("."))] = None
        return super().__contains__(key)


def resolve_overrides(config: dict[str, Any], overrides: Any) -> list[Override]:
    """Finds the place of each override. A name is a key, or a key after some of its sections and dots."""
    if not isinstance(overrides, Mapping | None):
        raise ConfigError(f"overrides must be a dict of config.json's keys, not {brief(overrides)}")
    if not overrides:
        return []
    present, asked = dict.fromkeys(_all_keys(config)), _asked_for(config)
    resolved = []
    for given, value in _flattened(overrides, ()):
        name = ".".join(given)
        places = _places(given, present, asked) or [(*_section(given[:-1], present, asked), given[-1])]
        resolved += [Override(name, keys, value) for keys in places]
    # What a family reads depends on the values: `factor` matters only once `rope_type` has changed.
    asked_now, firsts = _asked_for(overridden(config, resolved)), dict[Keys, Override]()
    known = present | asked | {keys: None for keys in asked_now if not _is_listed(keys)}
    for override in resolved:
        name, keys, value = override
        if (first := firsts.setdefault(keys, override)).value != value and first is not override:
            raise ConfigError(f"the overrides {first.name} and {name} give one setting two values")
        if keys not in known:
            _refuse_unknown(name, list(known))
    if idle := {each.name for each in resolved} - {each.name for each in resolved if each.keys in asked_now}:
        _log.warning("Overriding %s changes nothing in this model but its saved config.", min(idle))
    return resolved


def overridden(config: dict[str, Any], overrides: Sequence[Override]) -> dict[str, Any]:
    changed = copy.deepcopy(config)
    for _, keys, value in overrides:
        section = changed
        for key in keys[:-1]:
            if not isinstance(section.get(key := _spelled(section, key)), dict) and not _entries(
                section.get(key)
            ):
                section[key] = {}
            section = _entries(section[key]) or section[key]
        section[_spelled(section, keys[-1])] = value
    return changed


def json_value(value: Any, name: str) -> Any:
    """Returns a copy as JSON would give it back: with lists for tuples, and plain numbers for NumPy's."""
    try:
        return json.loads(json.dumps(value, default=lambda x: x.tolist()))
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise ConfigError(f"{name} must hold only what JSON can, not {brief(value)}") from None


def _flattened(overrides: Mapping[Any, Any], section: Keys) -> Iterator[tuple[Keys, Any]]:
    for name, value in overrides.items():
        keys = (*section, *str(name).strip().lower().split("."))
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, keys)
        else:
            yield keys, json_value(value, f"the override {'.'.join(keys)}")


def _all_keys(config: Mapping[str, Any], section: Keys = ()) -> Iterator[Keys]:
    for key, value in config.items():
        yield (keys := (*section, key.strip().lower()))
        if isinstance(value, dict):
            yield from _all_keys(value, keys)
        for number, entry in _entries(value).items():
            yield from _all_keys(entry, (*keys, number))


def _entries(value: Any) -> dict[str, dict[str, Any]]:
    """Returns a list of sections, such as the `layers` of a `ModelConfig`, by their numbers."""
    is_sections = isinstance(value, list) and all(isinstance(each, dict) for each in value)
    return {str(number): each for number, each in enumerate(value)} if is_sections else {}


def _asked_for(config: dict[str, Any]) -> dict[Keys, None]:
    (fields := _Recording(config, "config.json")).asked = {}
    with contextlib.suppress(ConfigError):  # an override may mend it, or else loading reports it
        read_fields(fields, "config.json")
    listed = (keys for keys in _all_keys(config) if _is_listed(keys) and keys[:1] in fields.asked)
    return fields.asked | dict.fromkeys(listed)


def _is_listed(keys: Keys) -> bool:
    return len(keys) > 2 and keys[1].isdecimal()


def _places(given: Keys, present: Mapping[Keys, None], asked: Mapping[Keys, None]) -> list[Keys]:
    """Returns the settings that a name means. Without a section, the text model's come before the tower's."""
    named = [keys for keys in {**present, **asked} if keys[-1] == given[-1] and _is_within(given, keys)]
    named = [keys for keys in named if keys[0] != "vision_config"] or named
    # A model's `width` is not that of its layers' MLPs, nor are a mixer's `heads` those of its indexer.
    depth = min(map(len, named), default=0)
    named = [keys for keys in named if len(keys) == depth or not _is_listed(keys)]
    read = [keys for keys in named if keys in asked]
    stated = [keys for keys in named if keys in present]
    return stated if set(stated) & set(read) or not read else [*stated, read[0]]


def _section(given: Keys, present: Mapping[Keys, None], asked: Mapping[Keys, None]) -> Keys:
    places = _places(given, present, asked) if given else [("text_config",)] * (("text_config",) in present)
    return places[0] if places else given


def _is_within(given: Keys, keys: Keys) -> bool:
    rest = iter(keys)
    return all(key in rest for key in given)


def _spelled(section: Mapping[str, Any], key: str) -> str:
    return next((each for each in section if each.strip().lower() == key), key)


def _refuse_unknown(name: str, known: Sequence[Keys]) -> NoReturn:
    candidates = list(dict.fromkeys(keys[-1] for keys in known))
    nearest = difflib.get_close_matches(name.rpartition(".")[2], candidates, n=3, cutoff=0)
    raise ConfigError(
        f"this model has no setting {brief(name)} to override; the nearest are {', '.join(nearest)}"
    )
