"""Matmuls that dequantise or upcast one piece of the weights at a time, and skip empty groups."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.arithmetic import einsum, zero_from
from pallas_kernels.loops import Loop, Tile, dynamic_loop, over_tiles
from pallas_kernels.matmul.activation import Activation
from pallas_kernels.matmul.formats import Weight, needs_widening, quantized, unpacked
from pallas_kernels.matmul.int8_inputs import inputs_for

GROUP_ROWS = 128
PIECE = 1 << 22  # weights converted at once
_PRODUCT = "t...i,...oi->t...o"


def product(x: Array, weight: Weight) -> Array:
    return einsum(_PRODUCT, inputs_for(weight, x), unpacked(weight))


def in_loop(weight: Weight, index: Array) -> Weight:
    """Ties a weight to a loop's index. On a CPU, XLA would upcast a whole BF16 weight before the loop."""
    return lax.optimization_barrier((weight, index))[0]


def matrix_of(stack: Weight, tile: Tile) -> Weight:
    return in_loop(stack, tile.sequence)[tile.sequence]


def matmul(loop: Loop, x: Array, weight: Weight, rows: Array) -> Array:
    x = zero_from(rows, x)
    widens = needs_widening(weight, jnp.float32) if jax.default_backend() == "cpu" else quantized(weight)
    if not widens or math.prod(weight.shape) <= PIECE or loop is not dynamic_loop:
        return product(x, weight)
    outputs, factors = weight.shape[-2], inputs_for(weight, x)
    size = max(1, PIECE * outputs // math.prod(weight.shape))
    weight = held.by_row() if (held := quantized(weight)) else weight

    def add_piece(index: Array, out: Array) -> Array:
        # Both slices clamp their start alike, so the last piece overlaps the one before.
        piece = jax.tree.map(
            lambda part: lax.dynamic_slice_in_dim(part, index * size, size, axis=-2), in_loop(weight, index)
        )
        part = einsum(_PRODUCT, factors, unpacked(piece))
        return lax.dynamic_update_slice_in_dim(out, part, index * size, axis=-1)

    return lax.fori_loop(0, -(-outputs // size), add_piece, jnp.zeros((*x.shape[:-1], outputs), jnp.float32))


def grouped_matmul(loop: Loop, x: Array, weights: Weight, boundaries: Array) -> Array:
    def multiply(tile: Tile, out: Array) -> Array:
        return tile.put(out, product(tile.take(x), matrix_of(weights, tile)))

    out = jnp.zeros((len(x), weights.shape[1]), jnp.float32)
    return over_tiles(loop, boundaries, len(x), GROUP_ROWS, multiply, out)


def gated_mlp(
    loop: Loop, x: Array, gate: Weight, up: Weight, down: Weight, rows: Array, *, activation: Activation
) -> Array:
    hidden = activation(matmul(loop, x, gate, rows), matmul(loop, x, up, rows))
    return matmul(loop, hidden.astype(x.dtype), down, rows)


def by_expert(experts: Array, rows: Array, count: int, most_compared: int = 1 << 26) -> tuple[Array, Array]:
    """Sorts (token, pick) pairs by expert. Returns the order, and the boundaries of the `count` experts."""
    pairs = jnp.where((jnp.arange(len(experts))[:, None] < rows) & (experts >= 0), experts, count).ravel()
    order = jnp.argsort(pairs)
    if (
        pairs.size * (count + 1) > most_compared
    ):  # comparing each pair with each expert needs no loop, but memory
        return order, jnp.searchsorted(pairs[order], jnp.arange(count + 1)).astype(jnp.int32)
    return order, jnp.sum(pairs < jnp.arange(count + 1)[:, None], axis=1, dtype=jnp.int32)


def routed_mlp(
    loop: Loop,
    x: Array,
    gate: Weight,
    up: Weight,
    down: Weight,
    experts: Array,
    shares: Array,
    rows: Array,
    *,
    activation: Activation,
) -> Array:
    (tokens, picks), (order, boundaries) = experts.shape, by_expert(experts, rows, gate.shape[0])

    def add_expert(tile: Tile, out: Array) -> Array:
        pair = tile.take(order)
        of_tokens = tile._replace(rows=jnp.where(tile.real, pair // picks, tokens))
        inputs = of_tokens.take(x)
        hidden = activation(product(inputs, matrix_of(gate, tile)), product(inputs, matrix_of(up, tile)))
        results = product(hidden.astype(x.dtype), matrix_of(down, tile))
        return out.at[of_tokens.rows].add(shares.ravel()[pair, None] * results, mode="drop")

    out = jnp.zeros((tokens, down.shape[1]), jnp.float32)
    return over_tiles(loop, boundaries, experts.size, min(tokens, GROUP_ROWS), add_expert, out)
