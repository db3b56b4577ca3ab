"""Everything that this package needs of JAX's private modules."""

import functools
from collections.abc import Callable
from typing import Any

from jax._src import compilation_cache, xla_bridge
from jax._src.lib import _jax


def has_started() -> bool:
    """Whether JAX has created its backends, and so their threads."""
    # `backends_are_initialized` takes a lock, which a forked child may find held.
    return bool(xla_bridge._backends)  # noqa: SLF001


@functools.cache
def on_unreadable_executable(discard: Callable[[str], bool]) -> None:
    """Has `discard(key)` called for an entry of the compilation cache that JAX cannot read.

    If it returns True, the entry counts as absent, so JAX compiles the program and writes it again.
    """
    read = compilation_cache.get_executable_and_time

    def read_or_discard(cache_key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return read(cache_key, *arguments, **options)
        except Exception:
            if not discard(cache_key):
                raise
            return None, None

    setattr(compilation_cache, "get_executable_and_time", read_or_discard)  # noqa: B010


def bind_cpu_collectives(host: str) -> None:
    """Makes the collectives between CPU processes listen on `host`, not on what the machine's name gives."""
    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname=host)
    setattr(_jax, "make_gloo_tcp_collectives", gloo)  # noqa: B010
