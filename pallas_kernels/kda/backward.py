"""KDA's backward pass. It finds the state at the start of each chunk, then takes the chunks in reverse."""

import functools
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.arithmetic import einsum
from pallas_kernels.backends import is_native, native_library
from pallas_kernels.derivatives import gradients, recomputed_gradients
from pallas_kernels.kda import RECURRENCE, gates, native, xla
from pallas_kernels.loops import Tile, counted_loop, over_tiles, reversed_loop


def kda(backend: str, inputs: Any, outputs: None, cotangents: Any, wanted: Any) -> tuple[Any, ...]:
    *by_token, boundaries, states = inputs
    if is_native(backend):
        *found, of_states = native.kda_gradients(
            native_library(backend), by_token, boundaries, states, cotangents
        )
        return *found, None, of_states
    (of_out, of_states), tokens = cotangents, len(by_token[0])
    chunk = functools.partial(xla.chunk, solve=_solve_by_products)

    def of_tile(tile: Tile) -> list[Array]:
        return [tile.take(x).astype(jnp.float32) for x in by_token]

    def number(tile: Tile) -> Array:
        return tile.rows[0] // xla.CHUNK + tile.sequence

    def advance(tile: Tile, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        states, starts = carry
        state = states[tile.sequence]
        return states.at[tile.sequence].set(chunk(state, *of_tile(tile))[1]), starts.at[number(tile)].set(
            state
        )

    starts = jnp.zeros_like(states, shape=(tokens // xla.CHUNK + len(states), *states.shape[1:]))
    _, starts = over_tiles(counted_loop, boundaries, tokens, xla.CHUNK, advance, (states, starts))

    def retreat(tile: Tile, carry: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        totals, of_states = carry
        given = tile.take(of_out), of_states[tile.sequence]
        of_state, *found = gradients(chunk, (starts[number(tile)], *of_tile(tile)), (True,) * 6, given)
        return list(map(tile.put, totals, found)), of_states.at[tile.sequence].set(of_state)

    zeros = [jnp.zeros_like(x, jnp.float32) for x in by_token]
    totals, of_states = over_tiles(reversed_loop, boundaries, tokens, xla.CHUNK, retreat, (zeros, of_states))
    return *totals, None, of_states


def _solve_by_products(overlaps: Array, values: Array) -> Array:
    """Solves by block substitution, since two batched LAPACK calls at once can deadlock."""
    size = overlaps.shape[-1]
    distance_bits = jnp.arange(size)[:, None] ^ jnp.arange(size)
    inverse = jnp.eye(size, dtype=jnp.float32) - overlaps * (distance_bits == 1)
    for level in range(1, (size - 1).bit_length()):
        inverse -= einsum("hij,hjk,hkl->hil", inverse, overlaps * (distance_bits >> level == 1), inverse)
    return einsum("hij,hjv->hiv", inverse, values)


def gated_kda(backend: str, inputs: Any, outputs: None, cotangents: Any, wanted: Any, **options: Any) -> Any:
    """The fused kernel keeps nothing from between its stages, so they are computed again around `kda`."""
    unfused = functools.partial(gates.with_gates, functools.partial(RECURRENCE.run, backend), **options)
    return recomputed_gradients(unfused, inputs, wanted, cotangents)
