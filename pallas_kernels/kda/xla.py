"""KDA in chunks, as matrix products."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from pallas_kernels.arithmetic import einsum
from pallas_kernels.kda import gates, reference
from pallas_kernels.loops import Loop, Tile, over_tiles

CHUNK = 16
# Its exponential is zero in float32, and unlike minus infinity it can be multiplied by zero.
MIN_LOG_DECAY = -200.0


def kda(
    loop: Loop, q: Array, k: Array, v: Array, log_decay: Array, beta: Array, boundaries: Array, states: Array
) -> tuple[Array, Array]:
    def advance(tile: Tile, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, states = carry
        # Padding reads as zeros, which neither decay the state nor write to it.
        inputs = [tile.take(x).astype(jnp.float32) for x in (q, k, v, log_decay, beta)]
        if len(tile.rows) == 1:
            read, state = reference.step(states[tile.sequence], *(x[0] for x in inputs))
        else:
            read, state = chunk(states[tile.sequence], *inputs)
        return tile.put(out, read), states.at[tile.sequence].set(state)

    return over_tiles(loop, boundaries, len(q), CHUNK, advance, (jnp.zeros_like(v), states))


def _substitute(overlaps: Array, values: Array) -> Array:
    """Solves by forward substitution, since a power series for the inverse cancels badly when keys repeat."""
    return lax.linalg.triangular_solve(overlaps, values, left_side=True, lower=True, unit_diagonal=True)


def chunk(
    state: Array,
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    *,
    solve: Callable[[Array, Array], Array] = _substitute,
) -> tuple[Array, Array]:
    """Returns a chunk's outputs and last state. `solve(a, b)` divides `b` by I + `a`, a lower triangle."""
    size = len(q)
    i, j, t = np.ogrid[:size, :size, :size]
    log_decay = jnp.maximum(log_decay, MIN_LOG_DECAY)
    # Each span's decay is summed by itself. A difference of running sums would lose a slow decay
    # that follows a fast one, and a quotient of exponentials would overflow.
    between = jnp.exp(einsum("ijt,thk->ijhk", jnp.asarray((j < t) & (t <= i), jnp.float32), log_decay))
    since_start = jnp.exp(jnp.cumsum(log_decay, axis=0))
    decayed_keys = between * k[None]

    def overlap(x: Array, diagonal: int) -> Array:
        return jnp.tril(jnp.sum(x[:, None] * decayed_keys, axis=-1).transpose(2, 0, 1), diagonal)

    strength = beta.T[:, :, None]
    delta = v.transpose(1, 0, 2) - einsum("ihk,hkv->hiv", k * since_start, state)
    updates = solve(strength * overlap(k, -1), strength * delta)
    out = einsum("ihk,hkv->ihv", q * since_start, state) + einsum("hij,hjv->ihv", overlap(q, 0), updates)
    return out, since_start[-1][:, :, None] * state + einsum("jhk,hjv->hkv", decayed_keys[-1], updates)


def gated_kda(loop: Loop, *arrays: Any, **options: Any) -> tuple[Array, gates.KdaState]:
    return gates.with_gates(functools.partial(kda, loop), *arrays, **options)
