"""Loops for the `xla` backend, whose cost follows the real tokens and not the padded shape."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

Carry = TypeVar("Carry")

# loop(count, bound, body, carry) runs `count` to `bound` steps. Steps past `count` must change nothing.
Loop = Callable[[Any, int, Callable[[Array, Any], Any], Any], Any]


def dynamic_loop(count: Array, bound: int, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    if bound == 1:
        return body(jnp.int32(0), carry)
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), body, carry)


def static_loop(count: Array, bound: int, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    return lax.scan(lambda c, i: (body(i, c), None), carry, jnp.arange(bound, dtype=jnp.int32))[0]


def counted_loop(count: Array, bound: int, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    """Is always a loop, and has one body for all tiles. Backward passes use it."""
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), body, carry)


def reversed_loop(count: Array, bound: int, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    return counted_loop(count, bound, lambda index, carry: body(count - 1 - index, carry), carry)


class Tile(NamedTuple):
    """Consecutive rows of one sequence, padded to a fixed size."""

    sequence: Int[Array, ""]
    offsets: Int[Array, " size"]  # from the sequence's first row
    rows: Int[Array, " size"]  # out of range where the tile is padded
    real: Bool[Array, " size"]

    def take(self, array: Array) -> Array:
        return array.at[self.rows].get(mode="fill", fill_value=0)

    def put(self, array: Array, values: Array) -> Array:
        return array.at[self.rows].set(values.astype(array.dtype), mode="drop")


def over_tiles(
    loop: Loop,
    boundaries: Int[Array, " sequences+1"],
    rows: int,
    size: int,
    body: Callable[[Tile, Carry], Carry],
    carry: Carry,
) -> Carry:
    """Folds `body` over each sequence's tiles, in order. `dynamic_loop` does not pad a lone row."""
    lengths = jnp.diff(boundaries)

    def run(size: int, counts: Array, bound: int, carry: Carry) -> Carry:
        ends = jnp.cumsum(counts)

        def step(index: Array, carry: Carry) -> Carry:
            sequence = jnp.minimum(jnp.sum(ends <= index), len(lengths) - 1)
            offsets = (index - ends[sequence] + counts[sequence]) * size + jnp.arange(size)
            real = (index < ends[-1]) & (offsets < lengths[sequence])
            places = jnp.where(real, boundaries[sequence] + offsets, rows)
            return body(Tile(sequence, offsets, places, real), carry)

        return loop(ends[-1], bound, step, carry)

    most, size = min(rows, len(lengths)), min(size, rows)
    if rows == 0:
        return carry
    if most == 1 or loop is not dynamic_loop:
        return run(size, -(-lengths // size), -(-rows // size) + most - 1, carry)
    carry = run(1, (lengths == 1).astype(jnp.int32), most, carry)
    return run(size, jnp.where(lengths > 1, -(-lengths // size), 0), rows // size + most, carry)
