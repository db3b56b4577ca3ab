"""KDA's recurrence on a TPU. XLA fuses the convolution, the gates and the norm around it."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array

from pallas_kernels.kda import gates
from pallas_kernels.kda.levels import level_masks
from pallas_kernels.kda.xla import MIN_LOG_DECAY
from pallas_kernels.tpu.launch import Blocked, dot, launch, size_of, whole
from pallas_kernels.tpu.tiles import Tiles, over_sequences

_CHUNK, _STEP_HEADS = 64, 8


def _step_kernel(_: Any, used: Any, columns: Any, v: Any, before: Any, out: Any, after: Any) -> None:
    """Decodes one token. `columns` is [4, key, heads]: each head's q, k, beta times k, and decay."""
    real = used[pl.program_id(1)] > 0
    for head in range(before.shape[0]):
        q, k, written, decay = (columns[n, :, head : head + 1] for n in range(4))
        state = before[head] * decay
        state += written * (v[head : head + 1] - jnp.sum(state * k, axis=0, keepdims=True))
        out[head : head + 1] = jnp.sum(state * q, axis=0, keepdims=True)
        after[head] = jnp.where(real, state, before[head])


def _step(interpret: bool, tiles: Tiles, inputs: list[Array], states: Array) -> tuple[Array, Array]:
    (q, k, v, log_decay, beta), (_, heads, key, value) = (x[:, 0] for x in inputs), states.shape
    each = math.gcd(heads, _STEP_HEADS)
    columns = jnp.stack([q, k, beta[..., None] * k, jnp.exp(log_decay)], axis=-2)
    columns = jnp.moveaxis(columns.reshape(len(q), -1, each, 4, key), 2, -1)
    grouped_v = v.reshape(len(v), -1, each, value)
    rows = Blocked(grouped_v, (None, None, each, value), lambda h, t, *_: (t, h, 0, 0))
    state = Blocked(states, (None, each, key, value), lambda h, t, group, _: (group[t], h, 0, 0))
    out, states = launch(
        interpret,
        _step_kernel,
        (tiles.group, tiles.used),
        [Blocked(columns, (None, None, 4, key, each), lambda h, t, *_: (t, h, 0, 0, 0)), rows, state],
        [rows, state],
        name="kda_step",
        grid=(heads // each, tiles.count),
        products=3.5 * v.size * key,
        traffic=size_of(columns, v, v) + 8 * v.size * key,
        aliases={2: 1},
    )
    return out.reshape(len(v), 1, heads, value), states


def _chunks_kernel(_: Any, offset: Any, used: Any, *refs: Any) -> None:
    *inputs, sums, pairs, before, out, after = refs
    tile, levels = pl.program_id(1), pairs.shape[0] - 1

    # The block of `after` stays on the chip for as long as the sequence is the same.
    @pl.when((offset[tile] == 0) | (tile == 0))
    def begin() -> None:
        after[...] = before[...]

    @pl.when(used[tile] > 0)
    def advance() -> None:
        q, k, v, log_decay, beta = (ref[...] for ref in inputs)
        scores, inverse, state = pairs[levels] * dot(q, k, transposed=True), pairs[levels], after[...]
        for level in range(levels):
            decay = jnp.exp(dot(sums[level], log_decay))
            scores += pairs[level] * dot(q * decay, k * decay, transposed=True)
            overlaps = pairs[level] * beta * dot(k * decay, k * decay, transposed=True)
            # Block substitution. A power series for the inverse cancels badly when keys repeat.
            inverse -= dot(dot(inverse, overlaps), inverse) if level else overlaps
        since_start, until_end = (jnp.exp(dot(sums[levels + n], log_decay)) for n in range(2))
        updates = dot(inverse, beta * (v - dot(k * since_start, state)))
        out[...] = dot(q * since_start, state) + dot(scores, updates)
        whole_decay = jnp.exp(jnp.sum(log_decay.T, axis=1, keepdims=True))
        after[...] = whole_decay * state + dot((k * until_end).T, updates)


def _chunks(interpret: bool, tiles: Tiles, inputs: list[Array], states: Array) -> tuple[Array, Array]:
    (q, k, v, log_decay, beta), (_, heads, key, value), size = inputs, states.shape, tiles.size
    by_head = [
        Blocked(jnp.moveaxis(x, 2, 0), (None, None, size, x.shape[3]), lambda h, t, *_: (h, t, 0, 0))
        for x in (q, k, v, jnp.maximum(log_decay, MIN_LOG_DECAY), beta[..., None])
    ]
    state = Blocked(states, (None, None, key, value), lambda h, t, group, *_: (group[t], h, 0, 0))
    levels = size.bit_length() - 1
    per_row = 3 * key * value + size * (3 * (levels + 1) * key + 2 * (levels - 1) * size + 2 * value)
    out, states = launch(
        interpret,
        _chunks_kernel,
        (tiles.group, tiles.offset, tiles.used),
        [*by_head, *map(whole, level_masks(size)), state],
        [by_head[2], state],
        name="kda_chunks",
        grid=(heads, tiles.count),
        products=beta.size * per_row,
        traffic=size_of(inputs, v, states, states),
        exponentials=(levels + 2) * k.size,
        aliases={7: 1},
    )
    return jnp.moveaxis(out, 0, 2), states


def kda(
    interpret: bool,
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    boundaries: Array,
    states: Array,
) -> tuple[Array, Array]:
    def advance(tiles: Tiles, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        # Padding is zeros, which neither decay the state nor write to it.
        inputs = [tiles.spread(x).astype(jnp.float32) for x in (q, k, v, log_decay, beta)]
        out, states = (_step if tiles.size == 1 else _chunks)(interpret, tiles, inputs, carry[1])
        return tiles.collect(out, carry[0]), states

    size = min(_CHUNK, max(8, pl.next_power_of_2(len(q))))
    return over_sequences(boundaries, len(q), size, advance, (jnp.zeros_like(v), states))


def gated_kda(interpret: bool, *arrays: Any, **options: Any) -> tuple[Array, gates.KdaState]:
    return gates.with_gates(functools.partial(kda, interpret), *arrays, **options)
