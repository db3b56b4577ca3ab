"""Reads `--against`, which says how the second side of a comparison differs from the first."""

import inspect
import re
import shlex
import typing
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from hla_jax.cli.options import ENGINE_SETTINGS
from hla_jax.errors import ConfigError, brief

_NAME = r"[A-Za-z][\w-]*"
_ALIASES = {"samples": "n"}
_TRUTHS = {"true": True, "on": True, "false": False, "off": False}


def changed_options(
    command: Callable[..., None], first: dict[str, Any], against: Sequence[str], allowed: Collection[str]
) -> dict[str, Any]:
    """Returns the first side's options with the settings of `against`, which may name those in `allowed`."""
    options, types = dict(first), typing.get_type_hints(command)
    settings = [each for text in against for each in _settings(text, {*first, *ENGINE_SETTINGS})]
    for name, value in settings:
        if name in ENGINE_SETTINGS:
            name, value = "engine", f"{name}={value}"
        if name not in allowed:
            raise ConfigError(
                f"--against cannot set {brief(name)}. It takes NAME=VALUE for {', '.join(allowed)}, "
                f"or for a setting of the engine: {', '.join(ENGINE_SETTINGS)}"
            )
        if value.lower() == "none" and name not in ("source", "extract"):  # for those, it is a value
            options[name] = inspect.signature(command).parameters[name].default
        elif types[name] == list[str] | None:
            options[name] = [*(options[name] or ()), value]
        else:
            kind, *_ = typing.get_args(types[name]) or [types[name]]  # int, for `int | None`
            options[name] = _converted(name, value, kind)
    if options == first:
        raise ConfigError(f"--against {brief(' '.join(against))} changes nothing")
    return options


def _converted(name: str, value: str, kind: type) -> Any:
    try:
        if value:
            return _TRUTHS[value.lower()] if kind is bool else kind(value)
    except (KeyError, ValueError):
        pass
    wanted = {bool: "true or false", int: "a whole number", float: "a number"}.get(kind, "a value")
    raise ConfigError(f"in --against, {name} takes {wanted}, not {brief(value)}")


def _settings(text: str, known: Collection[str]) -> Iterator[tuple[str, str]]:
    """Splits `a=1,b=2`, `a=1 b=2` or `--a 1 --b 2`. In `mesh=dp=2,tp=2`, `tp` is not known, so it stays."""
    if text.lstrip().startswith("--"):
        yield from _flags(text)
        return
    if not re.match(rf"\s*{_NAME}\s*=", text):
        raise ConfigError(
            f"--against takes NAME=VALUE, such as dtype=bfloat16 or source=FOLDER, not {brief(text)}"
        )
    starts = [m.start(1) for m in re.finditer(rf"[\s,;]({_NAME})\s*=", text) if _plain(m[1]) in known]
    for start, stop in zip([0, *starts], [*starts, len(text)], strict=True):
        name, _, value = text[start:stop].strip(" \t\n,;").partition("=")
        if name:
            yield _plain(name), value.strip()


def _flags(text: str) -> list[tuple[str, str]]:
    try:
        words = shlex.split(text)
    except ValueError as cause:
        raise ConfigError(f"--against {brief(text)}: {cause}") from None
    flags: list[list[str]] = []
    for word in words:
        if word.startswith("--"):
            flags.append(word[2:].split("=", 1))
        else:
            flags[-1].append(word)
    return [(_plain(name), " ".join(values) or "true") for name, *values in flags]


def _plain(name: str) -> str:
    name = name.strip().lower().replace("-", "_")
    return _ALIASES.get(name, name)
