"""Matmuls on a TPU. One kernel handles groups and packed weights; plain dense matmuls are left to XLA."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.arithmetic import einsum, zero_from
from pallas_kernels.loops import dynamic_loop
from pallas_kernels.matmul import xla
from pallas_kernels.matmul.activation import Activation
from pallas_kernels.matmul.formats import Weight, quantized
from pallas_kernels.matmul.int8_inputs import inputs_for, rounds_inputs
from pallas_kernels.matmul.tpu_weights import reader_of
from pallas_kernels.tpu import LANES
from pallas_kernels.tpu.launch import Blocked, launch, size_of
from pallas_kernels.tpu.tiles import Tiles

_MIN_ROWS, _MAX_ROWS, _BLOCK_WEIGHTS, _WAVE_ROWS = 16, 256, 1 << 20, 4096
_MAX_INPUTS = 1 << 14  # a block spans the whole input axis


def _supported(*weights: Weight) -> bool:
    return all(weight.shape[-1] <= _MAX_INPUTS and reader_of(weight).supported for weight in weights)


def _tiles(boundaries: Array, rows: int, usual: int, x: Array, *weights: Weight) -> Tiles:
    """Cuts the rows into tiles, sized for groups of about `usual` rows."""
    itemsize = 4 if any(map(rounds_inputs, weights)) else x.dtype.itemsize  # rounded inputs are float32
    fitting = (4 << 20) // (x.shape[1] * itemsize)
    size = max(_MIN_ROWS, min(pl.next_power_of_2(usual), _MAX_ROWS, pl.next_power_of_2(fitting + 1) // 2))
    return Tiles.of(boundaries[:-1], jnp.diff(boundaries), rows, size)


def _grouped(
    interpret: bool,
    tiles: Tiles,
    x: Array,
    stacks: Sequence[Weight],
    combine: Callable[..., Array] | None = None,
) -> Array:
    """Multiplies [tiles, size, inputs] by each tile's matrix. With two stacks, the products are combined."""
    (count, size, inputs), outputs = x.shape, stacks[0].shape[1]
    columns = min(outputs, max(1, _BLOCK_WEIGHTS // (inputs * len(stacks) * LANES)) * LANES, 8 * LANES)
    factors = x if x.dtype == jnp.bfloat16 else x.astype(jnp.float32)
    blocks = []
    for stack in stacks:
        parts = reader_of(stack).factor(inputs_for(stack, factors))
        own = Blocked(parts, (None, *parts.shape[1:]), lambda n, t, _: (t, 0, 0, 0))
        blocks.append([own, *reader_of(stack).blocks(tiles.group, columns)])

    def kernel(_: Any, *refs: Any) -> None:
        given, out = iter(refs), refs[-1]
        totals = [
            reader_of(stack).product(*itertools.islice(given, len(own)))
            for stack, own in zip(stacks, blocks, strict=True)
        ]
        out[...] = (combine(*totals) if combine else totals[0]).astype(out.dtype)

    out = jax.ShapeDtypeStruct((count, size, outputs), factors.dtype if combine else jnp.float32)
    across, groups = pl.cdiv(outputs, columns), stacks[0].shape[0]
    # Tiles vary fastest, so that a block of weights is copied once for all its group's rows.
    return launch(
        interpret,
        kernel,
        (tiles.group,),
        list(itertools.chain(*blocks)),
        [Blocked(out, (None, size, columns), lambda n, t, _: (t, 0, n))],
        name="gated_product" if combine else "product",
        grid=(across, tiles.count),
        products=x.size * outputs * len(stacks),
        traffic=size_of(stacks) * min(count, groups) / groups
        + size_of(x) * across * len(stacks)
        + size_of(out),
        exponentials=3 * out.size if combine else 0,
    )[0]


def grouped_matmul(interpret: bool, x: Array, weights: Weight, boundaries: Array) -> Array:
    if not len(x) or not _supported(weights):
        return xla.grouped_matmul(dynamic_loop, x, weights, boundaries)
    tiles = _tiles(boundaries, len(x), pl.cdiv(len(x), weights.shape[0]), x, weights)
    out = _grouped(interpret, tiles, tiles.spread(x), [weights])
    return tiles.collect(out, jnp.zeros((len(x), weights.shape[1]), jnp.float32))


def matmul(interpret: bool, x: Array, weight: Any, rows: Array) -> Array:
    if not quantized(weight):
        return einsum("t...i,...oi->t...o", zero_from(rows, x), weight)
    if x.ndim == 3 or not _supported(weight):
        return xla.matmul(dynamic_loop, x, weight, rows)
    return grouped_matmul(interpret, x, weight[None], jnp.stack([0, jnp.clip(rows, 0, len(x))]))


def gated_mlp(
    interpret: bool, x: Array, gate: Weight, up: Weight, down: Weight, rows: Array, *, activation: Activation
) -> Array:
    times = functools.partial(matmul, interpret, rows=rows)
    return times(activation(times(x, gate), times(x, up)).astype(x.dtype), down)


def routed_mlp(
    interpret: bool,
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
    if not experts.size or not _supported(gate, up, down):
        return xla.routed_mlp(dynamic_loop, x, gate, up, down, experts, shares, rows, activation=activation)
    count, (tokens, picks) = gate.shape[0], experts.shape
    order, boundaries = xla.by_expert(experts, rows, count)
    # On a mesh most picks are for other devices, so `experts.size` overstates a group.
    usual = min(pl.cdiv(experts.size, count), pl.cdiv(tokens, 8))
    every = _tiles(boundaries, experts.size, usual, x, gate, up, down)
    wave = min(len(every), _WAVE_ROWS // every.size)

    def add_wave(nth: Array, out: Array) -> Array:
        tiles = every.window(nth * wave, wave)
        pair = tiles.spread(order)
        token = jnp.where(tiles.real, pair // picks, tokens)
        inputs = x.at[token].get(mode="fill", fill_value=0)
        hidden = _grouped(interpret, tiles, inputs, [gate, up], activation)
        results = _grouped(interpret, tiles, hidden, [down])
        return out.at[token].add(shares.ravel()[pair][..., None] * results, mode="drop")

    waves = pl.cdiv(jnp.sum(every.used > 0), wave)
    return lax.fori_loop(0, waves, add_wave, jnp.zeros((tokens, down.shape[1]), jnp.float32))
