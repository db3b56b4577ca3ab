"""What surrounds KDA's recurrence in a layer, in plain JAX."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.arithmetic import rms_normalise, zero_from
from pallas_kernels.sequences import Sequences, sequence_of_rows


class KdaInputs(NamedTuple):
    """A layer's projections, before any convolution or activation."""

    q: Float[Array, "tokens heads width"]
    k: Float[Array, "tokens heads width"]
    v: Float[Array, "tokens heads width"]
    decay: Float[Array, "tokens heads width"]
    beta: Float[Array, "tokens heads"]
    gate: Float[Array, "tokens heads width"]


class KdaWeights(NamedTuple):
    taps: Float[Array, "3 taps heads width"]
    """The convolutions of q, k and v. The last tap meets the current token."""
    log_rate: Float[Array, " heads"]
    decay_bias: Float[Array, "heads width"]
    gain: Float[Array, " width"]


class KdaState(NamedTuple):
    recurrent: Float[Array, "slots heads width width"]
    history: Float[Array, "slots 3 taps-1 heads width"]
    """The last inputs of the three convolutions."""


def log_decay(decay: Array, weights: KdaWeights, lower_bound: float | None) -> Array:
    z = decay.astype(jnp.float32) + weights.decay_bias
    rate = jnp.exp(weights.log_rate.astype(jnp.float32))[:, None]
    if lower_bound is None:
        return -rate * jax.nn.softplus(z)
    return lower_bound * jax.nn.sigmoid(rate * z)


def around(
    recurrence: Callable[..., tuple[Array, Array]],
    inputs: KdaInputs,
    weights: KdaWeights,
    state: KdaState,
    sequences: Sequences,
    *,
    lower_bound: float | None,
    eps: float,
) -> tuple[Array, KdaState]:
    """`gated_kda`, given a form of the bare recurrence."""
    boundaries, used = sequences.boundaries, sequences.boundaries[-1]
    q, k, v, decay, beta, gate = (zero_from(used, x).astype(jnp.float32) for x in inputs)

    def start(pool: Array) -> Array:
        has_past = (sequences.past > 0).reshape(-1, *[1] * (pool.ndim - 1))
        return jnp.where(has_past, pool[sequences.slots], 0)

    history = start(state.history)
    (q, k, v), histories = zip(
        *(_convolve(x, weights.taps[i], history[:, i], boundaries) for i, x in enumerate((q, k, v))),
        strict=True,
    )
    q, k = _unit(q) * q.shape[-1] ** -0.5, _unit(k)
    decay, beta = log_decay(decay, weights, lower_bound), jax.nn.sigmoid(beta)
    out, recurrent = recurrence(q, k, v, decay, beta, boundaries, start(state.recurrent))
    out = rms_normalise(out, weights.gain, eps) * jax.nn.sigmoid(gate)

    slots = jnp.where(jnp.diff(boundaries) > 0, sequences.slots, len(state.recurrent))
    return out.astype(inputs.v.dtype), KdaState(
        state.recurrent.at[slots].set(recurrent, mode="drop"),
        state.history.at[slots].set(jnp.stack(histories, axis=1), mode="drop"),
    )


def _unit(x: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-6)


def _convolve(x: Array, taps: Array, history: Array, boundaries: Array) -> tuple[Array, Array]:
    """SiLU of a causal convolution over packed sequences, and each one's new history."""
    count, kept = history.shape[:2]
    both = jnp.concatenate([x, history.reshape(count * kept, *x.shape[1:])])

    def input_at(sequence: Array, row: Array) -> Array:
        offset = row - boundaries[sequence]
        return both[jnp.where(offset >= 0, row, len(x) + (sequence + 1) * kept + offset)]

    sequence, row = sequence_of_rows(boundaries, len(x)), jnp.arange(len(x))
    total = sum((taps[j] * input_at(sequence, row - kept + j) for j in range(kept)), taps[kept] * x)
    last_rows = boundaries[1:, None] + jnp.arange(-kept, 0)
    return jax.nn.silu(total), input_at(jnp.arange(count)[:, None], last_rows)
