"""Helpers for the start-up self-tests of accelerators."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def outside_jit(trial: Callable[[], T]) -> T:
    """Runs `trial` on a new thread, outside the caller's `jax.jit` trace and thread-local settings."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(trial).result()


def one_line(error: Exception) -> str:
    """Shortens an error to one line, since compilers and plugins print whole programs."""
    return " ".join(str(error).split())[:500]
