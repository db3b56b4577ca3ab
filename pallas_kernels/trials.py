"""What the start-up tests of all devices share."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def outside_jit(trial: Callable[[], T]) -> T:
    """The caller may be inside `jax.jit`. Another thread is not, and has none of its settings."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(trial).result()


def one_line(error: Exception) -> str:
    """Compilers and plugins print whole programs."""
    return " ".join(str(error).split())[:500]
