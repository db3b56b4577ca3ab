"""Writes the dataclasses of `hla_jax.config` as JSON values, and reads and checks them."""

import dataclasses
import types
import typing
from typing import Any, NoReturn

import numpy as np

from hla_jax import config as configs
from hla_jax.errors import ConfigError, brief, is_number
from hla_jax.layers.registry import registered_configs

_TYPE = "type"
_MAY_BE_ZERO = "shared_key_width", "gain_offset", "frequencies"


def as_json(value: Any, where: str) -> Any:
    """A dataclass becomes an object with its fields, and with its class's name as `type`."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value) if field.init)
        fields = {name: as_json(getattr(value, name), f"{where}.{name}") for name in names}
        return {_TYPE: type(value).__name__, **fields}
    if isinstance(value, list | tuple | np.ndarray):
        return [as_json(each, f"{where}[{nth}]") for nth, each in enumerate(value)]
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, bool | int | float | str | None):
        _refuse(where, value, "a number, a string, a tuple or a dataclass")
    return value


def from_json(value: Any, hint: Any, where: str) -> Any:
    """Reverses `as_json` for a value of the type `hint`. Classes are looked up, and never imported."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = typing.get_args(hint) if is_union else (hint,)
    if value is None and type(None) in options:
        return None
    if any(dataclasses.is_dataclass(each) or each is configs.MixerConfig for each in options):
        return _dataclass(value, options, where)
    if isinstance(value, list) and (typing.get_origin(options[0]) is tuple or hint is Any):
        item = (*typing.get_args(options[0]), Any)[0]
        return tuple(from_json(each, item, f"{where}[{nth}]") for nth, each in enumerate(value))
    for kinds, fits, wanted in (
        ({bool}, isinstance(value, bool), "true or false"),
        (
            {int},
            is_number(value) and value == int(value) and abs(value) < 2**31,
            "a whole number below 2**31",
        ),
        ({float}, is_number(value), "a number"),
    ):
        if set(options) - {type(None)} == kinds and not fits:
            _refuse(where, value, wanted)
    if isinstance(value, list | dict) or typing.get_origin(options[0]) is tuple:
        _refuse(where, value, f"a {getattr(hint, '__name__', hint)}")
    return int(value) if set(options) - {type(None)} == {int} else value


def _dataclass(value: Any, options: tuple[Any, ...], where: str) -> Any:
    known: list[Any] = [each for each in options if dataclasses.is_dataclass(each)]
    if configs.MixerConfig in options:
        known += [each for each in registered_configs() if issubclass(each, configs.MixerConfig)]
    elif configs.MoeConfig in options:
        known += [each for each in registered_configs() if hasattr(each, "active")]
    kinds = {each.__name__.lower(): each for each in known}
    given = {key.strip().lower(): each for key, each in value.items()} if isinstance(value, dict) else {}
    if (kind := kinds.get(str(name := given.pop(_TYPE, None)).strip().lower())) is None:
        wanted = " or ".join(each.__name__ for each in kinds.values())
        _refuse(where, name or value, f"{wanted}. A class of your own must be imported, with its @implements")
    hints, spelled = _hints(kind), {field.name.lower(): field.name for field in dataclasses.fields(kind)}
    given = {spelled.get(key, key): each for key, each in given.items()}
    try:
        built = kind(**{key: from_json(x, hints.get(key, Any), f"{where}.{key}") for key, x in given.items()})
    except TypeError as cause:
        raise ConfigError(f"{where} is not a valid {kind.__name__}: {cause}") from None
    if kind.__module__.startswith(("hla_jax.", "pallas_kernels.")):
        _require_consistent(built, where)
    return built


def _hints(kind: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(kind)
    except NameError:  # a quoted name that is local to a function
        return {}


def _require_consistent(part: Any, where: str) -> None:
    for name, value in vars(part).items():
        sign = -1 if name == "lower_bound" else 1
        if is_number(value) and (value * sign < 0 or (value == 0 and name not in _MAY_BE_ZERO)):
            _refuse(f"{where}.{name}", value, "negative" if sign < 0 else "positive")
    for name, holds, wanted in _conditions(part):
        if not holds:
            _refuse(f"{where}.{name}", getattr(part, name), wanted)


def _conditions(part: Any) -> typing.Iterator[tuple[str, bool, str]]:
    if isinstance(part, configs.KdaConfig | configs.AttentionConfig):
        yield "key_heads", part.heads % part.key_heads == 0, f"a divisor of the {part.heads} heads"
    if isinstance(part, configs.AttentionConfig):
        most = part.head_width // 2
        yield "rotary", len(part.rotary.frequencies) <= most, f"of at most {most} frequencies"
    if isinstance(part, configs.IndexerConfig):
        yield "top_k", part.top_k % part.tokens_per_key == 0, f"a multiple of {part.tokens_per_key}"
    if isinstance(part, configs.MoeConfig):
        size, rest = divmod(part.experts, part.groups)
        yield "groups", not rest and size >= min(2, part.groups), "a number of equal groups of two or more"
        yield "active_groups", part.active_groups <= part.groups, f"at most {part.groups}"
        yield "active", part.active <= size * part.active_groups, f"at most {size * part.active_groups}"


def _refuse(where: str, value: Any, wanted: str) -> NoReturn:
    raise ConfigError(f"{where} is {brief(value)}, but it must be {wanted}")
