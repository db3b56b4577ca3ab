"""The backward passes of the products. A frozen weight gets no gradient, and is widened a piece at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.arithmetic import einsum, zero_from
from pallas_kernels.backends import is_native, native_library
from pallas_kernels.cpu.library import Library
from pallas_kernels.derivatives import any_wanted, fenced, gradients, only, recomputed_gradients
from pallas_kernels.loops import Tile, counted_loop, over_tiles
from pallas_kernels.matmul import DENSE, native, xla
from pallas_kernels.matmul.activation import Activation
from pallas_kernels.matmul.formats import Weight, needs_widening, quantized, unpacked

FEWEST_ROWS, MOST_ROWS = 16, 512  # of a tile
_FEWEST_COLUMNS = 64


def matmul(backend: str, inputs: Any, outputs: None, cotangent: Array, wanted: Any) -> tuple[Any, ...]:
    x, weight, rows = inputs
    if is_native(backend) and native.suits_bulk(x, weight):
        return *_in_bulk(native_library(backend), x, weight, rows, cotangent, wanted), None
    cotangent = cotangent.astype(jnp.float32)
    of_x = zero_from(rows, _transposed_product(cotangent, weight)) if wanted[0] else None
    if not any_wanted(wanted[1]):
        return of_x, None, None
    return of_x, gradients(xla.product, (zero_from(rows, x), weight), (False, wanted[1]), cotangent)[1], None


def matmuls(backend: str, inputs: Any, outputs: None, cotangents: Any, wanted: Any) -> tuple[Any, ...]:
    x, weights, rows = inputs
    each = [
        matmul(backend, (x, weight, rows), None, cotangent, (wanted[0], keep))
        for weight, cotangent, keep in zip(weights, cotangents, wanted[1], strict=True)
    ]
    of_weights = (
        results[1] if any_wanted(keep) else only(keep, weight)
        for results, keep, weight in zip(each, wanted[1], weights, strict=True)
    )
    return sum(results[0] for results in each) if wanted[0] else None, tuple(of_weights), None


def _in_bulk(library: Library, x: Array, weight: Array, rows: Array, cotangent: Array, wanted: Any) -> Any:
    """The kernel reads BF16 weights as they are stored."""
    multiply = functools.partial(native.bulk_product, library)
    of_x = multiply(cotangent, weight, rows) if wanted[0] else None
    if not wanted[1]:
        return of_x, None
    if weight.shape[1] < _FEWEST_COLUMNS:  # as in LoRA, whose rank would not fill a vector
        return of_x, multiply(x, cotangent, rows, (True, False)).T
    return of_x, multiply(cotangent, x, rows, (True, False))


def _transposed_product(cotangent: Array, weight: Weight) -> Array:
    def product(cotangent: Array, weight: Weight) -> Array:
        return einsum("t...o,...oi->t...i", cotangent, unpacked(weight).astype(jnp.float32))

    if not needs_widening(weight, jnp.float32):
        return product(cotangent, weight)
    outputs, pieces = weight.shape[-2], -(-math.prod(weight.shape) // xla.PIECE)
    if (size := -(-outputs // pieces)) == outputs:
        return fenced(product, cotangent, weight)
    weight = held.by_row() if (held := quantized(weight)) else weight

    def add_piece(index: Array, total: Array) -> Array:
        start = jnp.minimum(index * size, outputs - size)  # so the last piece may overlap the one before
        piece = jax.tree.map(
            lambda part: lax.dynamic_slice_in_dim(part, start, size, axis=-2), xla.in_loop(weight, index)
        )
        factors = lax.dynamic_slice_in_dim(cotangent, start, size, axis=-1)
        return total + product(jnp.where(start + jnp.arange(size) >= index * size, factors, 0), piece)

    zeros = jnp.zeros_like(cotangent, shape=(*cotangent.shape[:-1], weight.shape[-1]))
    return lax.fori_loop(0, -(-outputs // size), add_piece, zeros)


def grouped_matmul(backend: str, inputs: Any, outputs: None, cotangent: Array, wanted: Any) -> Any:
    x, weights, boundaries = inputs
    order, shares = jnp.arange(len(x)), jnp.ones((len(x), 1), jnp.float32)
    of_x, _, (of_weights,) = _by_groups(
        xla.product, (x, shares, (weights,)), (wanted[0], False, wanted[1:2]), cotangent, order, boundaries
    )
    return of_x, of_weights, None


def gated_mlp(
    backend: str, inputs: Any, outputs: None, cotangent: Array, wanted: Any, *, activation: Activation
) -> tuple[Any, ...]:
    def unfused(x: Array, gate: Weight, up: Weight, down: Weight, rows: Array) -> Array:
        multiply = functools.partial(DENSE.run, backend, dtype=jnp.dtype(jnp.float32))
        hidden = activation(multiply(x, gate, rows), multiply(x, up, rows))
        return multiply(hidden.astype(x.dtype), down, rows)

    return recomputed_gradients(unfused, inputs, wanted, cotangent)


def routed_mlp(
    backend: str, inputs: Any, outputs: None, cotangent: Array, wanted: Any, *, activation: Activation
) -> tuple[Any, ...]:
    x, gate, up, down, experts, shares, rows = inputs

    def mlp(x: Array, gate: Weight, up: Weight, down: Weight) -> Array:
        return xla.product(activation(xla.product(x, gate), xla.product(x, up)).astype(x.dtype), down)

    groups = xla.by_expert(experts, rows, gate.shape[0], most_compared=0)
    arrays, keep = (x, shares, (gate, up, down)), (wanted[0], wanted[5], wanted[1:4])
    of_x, of_shares, of_stacks = _by_groups(mlp, arrays, keep, cotangent, *groups)
    return of_x, *of_stacks, None, of_shares, None


def _by_groups(
    function: Callable[..., Array],
    inputs: Any,
    wanted: Any,
    cotangent: Array,
    order: Array,
    boundaries: Array,
) -> tuple[Any, ...]:
    """Differentiates each token's sum over its picks of `share * function(x, *the group's matrices)`.

    The inputs are `x`, the shares `[tokens, picks]` and the stacks of matrices. `order` sorts the pairs of a
    token and a pick by group, and `boundaries` cut it into the groups.
    """
    x, shares, stacks = inputs
    (tokens, picks), groups = shares.shape, len(boundaries) - 1

    def weighted(x: Array, share: Array, matrices: tuple[Weight, ...]) -> Array:
        return share[:, None] * function(x, *matrices)

    def add_tile(tile: Tile, totals: Any) -> Any:
        pair = tile.take(order)
        of_pairs = tile._replace(rows=jnp.where(tile.real, pair, shares.size))
        of_tokens = tile._replace(rows=jnp.where(tile.real, pair // picks, tokens))
        matrices = tuple(xla.matrix_of(stack, tile) for stack in stacks)
        own = of_tokens.take(x), of_pairs.take(shares.ravel()), matrices
        found = gradients(weighted, own, wanted, of_tokens.take(cotangent))
        places = of_tokens.rows, jnp.divmod(of_pairs.rows, picks), tile.sequence
        return tuple(map(_added_at, places, totals, found))

    # Groups differ in size, so tiles that are smaller than their mean hold less padding.
    size = min(max(FEWEST_ROWS, shares.size // groups // 2), MOST_ROWS)
    zeros = jax.tree.map(lambda part: jnp.zeros_like(part, jnp.float32), only(wanted, inputs))
    return over_tiles(counted_loop, boundaries, shares.size, size, add_tile, zeros)


def _added_at(place: Any, totals: Any, parts: Any) -> Any:
    return jax.tree.map(
        lambda total, x: total.at[place].add(x.astype(total.dtype), mode="drop"), totals, parts
    )
