"""Collectives, for use inside `shard_map`. Over one device, none costs anything."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from sharding.rules import Axes

# From a block of rows, and how many of them are in use, to as many rows.
Product = Callable[[Array, Array], Array]


def size(axes: Axes) -> int:
    return lax.axis_size(axes) if axes else 1


def index(axes: Axes) -> Any:
    return lax.axis_index(axes) if size(axes) > 1 else 0


def psum(x: Any, axes: Axes) -> Any:
    return lax.psum(x, axes) if size(axes) > 1 else x


def all_gather(x: Array, axes: Axes, axis: int = 0) -> Array:
    """Every device's `x`, end to end."""
    return lax.all_gather(x, axes, axis=axis % x.ndim, tiled=True) if size(axes) > 1 else x


def own_part(x: Array, axes: Axes, axis: int = 0) -> Array:
    """The reverse of `all_gather`."""
    length = x.shape[axis] // size(axes)
    return lax.dynamic_slice_in_dim(x, index(axes) * length, length, axis) if size(axes) > 1 else x


def psum_scatter(x: Array, axes: Axes) -> Array:
    """This device's rows of the sum."""
    return lax.psum_scatter(x, axes, tiled=True) if size(axes) > 1 else x


def all_to_all(x: Array, axes: Axes, joined_along: int = 0) -> Array:
    """An all-to-all: the nth device gets the nth block of rows from each."""
    return lax.all_to_all(x, axes, 0, joined_along, tiled=True) if size(axes) > 1 else x


def from_earlier(x: Any, axes: Axes, distance: int = 1) -> Any:
    """What the device so many places before this one has; zeros if there is none."""
    pairs = [(source, source + distance) for source in range(size(axes) - distance)]
    return lax.ppermute(x, axes, pairs) if pairs else jax.tree.map(jnp.zeros_like, x)


def all_reduce(x: Shaped[Array, "*shape"], inner: Axes, outer: Axes) -> Shaped[Array, "*shape"]:
    """The sum over both. The `outer` links, which are slower, carry only a device's share of it."""
    if 1 in (size(inner), size(outer)):
        return psum(psum(x, inner), outer)
    share = psum_scatter(jnp.pad(x.ravel(), (0, -x.size % size(inner))), inner)
    return all_gather(psum(share, outer), inner)[: x.size].reshape(x.shape)


def gathered_product(
    product: Product, x: Shaped[Array, "rows *inputs"], used: Int[Array, ""], axes: Axes
) -> Shaped[Array, "all_rows *outputs"]:
    """`product(all_gather(x), used)`, where each block travels on round the ring while it is multiplied."""
    count = size(axes)
    if count == 1:
        return product(x, used)

    def multiplied(block: Array, turn: Any) -> Array:
        return product(block, _used_of(used, (index(axes) - turn) % count, len(x)))

    def one_turn(block: Array, turn: Array) -> tuple[Array, Array]:
        return _passed_on(block, axes), multiplied(block, turn)

    last, results = lax.scan(one_turn, x, jnp.arange(count - 1))
    results = jnp.concatenate([results, multiplied(last, count - 1)[None]])
    return results[(index(axes) - jnp.arange(count)) % count].reshape(-1, *results.shape[2:])


def scattered_product(
    product: Product, x: Shaped[Array, "all_rows *inputs"], used: Int[Array, ""], axes: Axes
) -> Shaped[Array, "rows *outputs"]:
    """`psum_scatter(product(x, used))`, where each sum travels on while the next block is multiplied."""
    count = size(axes)
    if count == 1:
        return product(x, used)
    blocks = x.reshape(count, -1, *x.shape[1:])

    def multiplied(turn: Any) -> Array:
        number = (index(axes) - turn - 1) % count
        return product(blocks[number], _used_of(used, number, blocks.shape[1]))

    def one_turn(running: Array, turn: Array) -> tuple[Array, None]:
        return _passed_on(running, axes) + multiplied(turn), None

    return lax.scan(one_turn, multiplied(0), jnp.arange(1, count))[0]


def _used_of(used: Array, block: Array, rows: int) -> Array:
    return jnp.clip(used - block * rows, 0, rows)


def _passed_on(x: Array, axes: Axes) -> Array:
    return lax.ppermute(x, axes, [(source, (source + 1) % size(axes)) for source in range(size(axes))])
