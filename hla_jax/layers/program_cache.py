"""Owns a model's jitted functions, so that their executables are freed with the model.

JAX keeps a function's executables for as long as the function lives, which at module level is for ever.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

Built = TypeVar("Built")


class ProgramCache:
    """JAX's caches keep static arguments alive, so those may refer to a `ProgramCache` only weakly."""

    def __init__(self) -> None:
        self._built: dict[Hashable, Any] = {}

    def get(self, build: Callable[..., Built], *arguments: Hashable) -> Built:
        """Returns `build(*arguments)`, which is called once for equal arguments."""
        if (built := self._built.get(key := (build, *arguments))) is None:
            built = self._built[key] = build(*arguments)
        return built

    def jit(self, function: Callable[..., Any], static: int, donated: int = 0) -> Any:
        """Returns `function` under `jax.jit`. Its first arguments are `static`, and the next `donated`."""
        return self.get(_jit_a_copy, function, static, donated)

    # As an attribute of a model, it must not tell two pytrees apart, nor be copied with its executables.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProgramCache)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramCache, ()

    def __repr__(self) -> str:
        return "ProgramCache()"


def _jit_a_copy(function: Callable[..., Any], static: int, donated: int) -> Any:
    copy = functools.wraps(function)(lambda *arguments: function(*arguments))
    return jax.jit(copy, static_argnums=range(static), donate_argnums=range(static, static + donated))


_alive = weakref.WeakValueDictionary[Hashable, ProgramCache]()


def shared_by(*shapes: Hashable) -> ProgramCache:
    """Returns the cache of the live models whose programs have these shapes, or else a new one."""
    return _alive.setdefault(shapes, ProgramCache())
