"""Collectives, for use inside `shard_map`. Over one device, they cost nothing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from sharding.rules import Axes

# (a block of rows, how many of them are in use) -> as many output rows
Product = Callable[[Array, Array], Array]


def size(axes: Axes) -> int:
    return lax.axis_size(axes) if axes else 1


def index(axes: Axes) -> Any:
    return lax.axis_index(axes) if size(axes) > 1 else 0


def without(axes: Axes, others: Axes) -> Axes:
    return tuple(axis for axis in axes if axis not in others)


def psum(x: Any, axes: Axes) -> Any:
    return lax.psum(x, axes) if size(axes) > 1 else x


def all_gather(x: Array, axes: Axes, axis: int = 0) -> Array:
    return lax.all_gather(x, axes, axis=axis % x.ndim, tiled=True) if size(axes) > 1 else x


def local_shard(x: Array, axes: Axes, axis: int = 0) -> Array:
    """This device's slice of `x`: the inverse of `all_gather`."""
    length = x.shape[axis] // size(axes)
    return lax.dynamic_slice_in_dim(x, index(axes) * length, length, axis) if size(axes) > 1 else x


def padded(x: Array, multiple: int, axis: int = 0) -> Array:
    """Pads an axis with zeros to a multiple, so that devices can split it."""
    return jnp.pad(x, [(0, -length % multiple * (at == axis)) for at, length in enumerate(x.shape)])


def psum_scatter(x: Array, axes: Axes, axis: int = 0) -> Array:
    """Reduce-scatter: returns this device's slice of the sum."""
    return lax.psum_scatter(x, axes, scatter_dimension=axis, tiled=True) if size(axes) > 1 else x


def all_to_all(x: Array, axes: Axes, concat_axis: int = 0, split_axis: int = 0) -> Array:
    """Sends the nth block along `split_axis` to the nth device."""
    return lax.all_to_all(x, axes, split_axis, concat_axis, tiled=True) if size(axes) > 1 else x


def from_earlier(x: Any, axes: Axes, distance: int = 1) -> Any:
    """Receives `x` from the device `distance` places earlier, or zeros if there is none."""
    pairs = [(source, source + distance) for source in range(size(axes) - distance)]
    return lax.ppermute(x, axes, pairs) if pairs else jax.tree.map(jnp.zeros_like, x)


def all_reduce(x: Shaped[Array, "*shape"], inner: Axes, outer: Axes) -> Shaped[Array, "*shape"]:
    """Hierarchical all-reduce over both sets of axes. The slower `outer` links carry only a shard."""
    if 1 in (size(inner), size(outer)):
        return psum(psum(x, inner), outer)
    share = psum_scatter(jnp.pad(x.ravel(), (0, -x.size % size(inner))), inner)
    return all_gather(psum(share, outer), inner)[: x.size].reshape(x.shape)


def gathered_product(
    product: Product, x: Shaped[Array, "rows *inputs"], used: Int[Array, ""], axes: Axes
) -> Shaped[Array, "all_rows *outputs"]:
    """Computes `product(all_gather(x), used)` on a ring, sending each block on while it is multiplied."""
    count = size(axes)
    if count == 1:
        return product(x, used)

    def multiplied(block: Array, turn: Any) -> Array:
        return product(block, _used_of(used, (index(axes) - turn) % count, len(x)))

    def one_turn(block: Array, turn: Array) -> tuple[Array, Array]:
        return _ring_shift(block, axes), multiplied(block, turn)

    last, results = lax.scan(one_turn, x, jnp.arange(count - 1))
    results = jnp.concatenate([results, multiplied(last, count - 1)[None]])
    return results[(index(axes) - jnp.arange(count)) % count].reshape(-1, *results.shape[2:])


def scattered_product(
    product: Product, x: Shaped[Array, "all_rows *inputs"], used: Int[Array, ""], axes: Axes
) -> Shaped[Array, "rows *outputs"]:
    """Computes `psum_scatter(product(x, used))` on a ring, sending each sum on during the next product."""
    count = size(axes)
    if count == 1:
        return product(x, used)
    blocks = x.reshape(count, -1, *x.shape[1:])

    def multiplied(turn: Any) -> Array:
        number = (index(axes) - turn - 1) % count
        return product(blocks[number], _used_of(used, number, blocks.shape[1]))

    def one_turn(running: Array, turn: Array) -> tuple[Array, None]:
        return _ring_shift(running, axes) + multiplied(turn), None

    return lax.scan(one_turn, multiplied(0), jnp.arange(1, count))[0]


def _used_of(used: Array, block: Array, rows: int) -> Array:
    return jnp.clip(used - block * rows, 0, rows)


def _ring_shift(x: Array, axes: Axes) -> Array:
    return lax.ppermute(x, axes, [(source, (source + 1) % size(axes)) for source in range(size(axes))])
