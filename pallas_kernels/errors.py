"""Errors of the operators."""

from collections.abc import Sequence
from typing import Any


class BackendError(ValueError):
    """A backend is unknown, or cannot run here."""


def require_shape(name: str, array: Any, shape: Sequence[int | None]) -> None:
    """Raises unless `array` has `shape`, in which None stands for any size."""
    found = tuple(array.shape)
    if len(found) != len(shape) or any(n not in (None, m) for n, m in zip(shape, found, strict=True)):
        wanted = ", ".join("any" if n is None else str(n) for n in shape)
        raise ValueError(f"{name} has shape {list(found)}, but [{wanted}] is needed")
