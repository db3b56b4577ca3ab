"""Errors of the operators."""

from collections.abc import Sequence
from typing import Any

import chex
import jax
import numpy as np


class BackendError(ValueError):
    """A backend is unknown, or cannot run here."""


def require_shape(name: str, array: Any, shape: Sequence[int | None]) -> None:
    """Raises unless `array` has `shape`, in which None stands for any size."""
    try:
        chex.assert_shape(jax.ShapeDtypeStruct(array.shape, np.uint8), tuple(shape))
    except AssertionError:
        wanted = ", ".join("any" if n is None else str(n) for n in shape)
        raise ValueError(f"{name} has shape {list(array.shape)}, but [{wanted}] is needed") from None
