"""Finds the module that implements a part's config."""

from collections.abc import Callable
from typing import Any, TypeVar

from hla_jax.errors import ConfigError

Module = TypeVar("Module", bound=type)
_MODULES: dict[type, type] = {}


def implements(config: type) -> Callable[[Module], Module]:
    """A class decorator, which makes that module the one that is built for this type of config."""

    def register(module: Module) -> Module:
        _MODULES[config] = module
        return module

    return register


def module_for(config: Any) -> Any:
    if type(config) not in _MODULES:
        name = type(config).__name__
        raise ConfigError(f"no module implements {name}; mark its class with @implements({name})")
    return _MODULES[type(config)]


def registered_configs() -> list[type]:
    return list(_MODULES)
