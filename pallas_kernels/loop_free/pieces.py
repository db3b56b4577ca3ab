"""Cuts work into pieces of a fixed size, which bounds its memory where there is no loop to."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

PIECE = 1 << 26  # values


def cuts(count: int, values_each: int) -> list[slice]:
    size = max(1, PIECE // values_each)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def by_rows(function: Callable[..., Array], values_each: int, *arrays: Any) -> Array:
    """`function` of all rows of the arrays, where it holds about `values_each` values for each row."""
    pieces = cuts(len(arrays[0]), values_each)
    return jnp.concatenate([function(*jax.tree.map(lambda x, rows=rows: x[rows], arrays)) for rows in pieces])
