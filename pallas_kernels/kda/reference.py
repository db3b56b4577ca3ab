"""Reference KDA: one token at a time."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.arithmetic import einsum
from pallas_kernels.kda import gates
from pallas_kernels.sequences import sequence_of_rows


def step(state: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> tuple[Array, Array]:
    state = jnp.exp(log_decay)[:, :, None] * state
    update = beta[:, None] * (v - einsum("hkv,hk->hv", state, k))
    state = state + k[:, :, None] * update[:, None, :]
    return einsum("hkv,hk->hv", state, q), state


def kda(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, boundaries: Array, states: Array
) -> tuple[Array, Array]:
    def token(states: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        sequence, real, *inputs = row
        out, state = step(states[sequence], *(x.astype(jnp.float32) for x in inputs))
        return states.at[sequence].set(jnp.where(real, state, states[sequence])), jnp.where(real, out, 0)

    sequence, real = sequence_of_rows(boundaries, len(q)), jnp.arange(len(q)) < boundaries[-1]
    states, out = lax.scan(token, states, (sequence, real, q, k, v, log_decay, beta))
    return out.astype(v.dtype), states


gated_kda = functools.partial(gates.with_gates, kda)
