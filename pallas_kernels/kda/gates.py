"""The short convolution, gates and output norm around KDA's recurrence, in plain JAX."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.arithmetic import rms_normalise, zero_from

_L2_EPS = 1e-6


class KdaInputs(NamedTuple):
    """A layer's projections, before any convolution or activation. Consecutive heads share a key head."""

    q: Float[Array, "tokens key_heads key"]
    k: Float[Array, "tokens key_heads key"]
    v: Float[Array, "tokens heads value"]
    decay: Float[Array, "tokens heads #key"]
    """The decay gate's input, per key channel or per head."""
    beta: Float[Array, "tokens heads"]
    gate: Float[Array, "tokens heads value"]


class KdaWeights(NamedTuple):
    taps: Float[Array, "taps key_heads channels"]
    """Short convolution weights for a key head's q, k and its heads' v. The last tap is the current token."""
    log_rate: Float[Array, " heads"]
    decay_bias: Float[Array, "heads #key"]
    gain: Float[Array, " value"]


class KdaState(NamedTuple):
    recurrent: Float[Array, "slots heads key value"]
    history: Float[Array, "slots taps-1 key_heads channels"]
    """The last inputs of the convolution."""


class Layout(Protocol):
    """The part of `Sequences` that `with_gates` uses. Sequence parallelism has its own implementation."""

    @property
    def boundaries(self) -> Array: ...

    def load(self, pool: Array) -> Array: ...

    def save(self, pool: Array, states: Array) -> Array: ...

    def windows(self, x: Array, history: Array) -> tuple[list[Array], Array]: ...


def log_decay(decay: Array, weights: KdaWeights, lower_bound: float | None) -> Array:
    z = decay.astype(jnp.float32) + weights.decay_bias
    rate = jnp.exp(weights.log_rate.astype(jnp.float32))[:, None]
    if lower_bound is None:
        return -rate * jax.nn.softplus(z)
    return lower_bound * jax.nn.sigmoid(rate * z)


def with_gates(
    recurrence: Callable[..., tuple[Array, Array]],
    inputs: KdaInputs,
    weights: KdaWeights,
    state: KdaState,
    sequences: Layout,
    *,
    lower_bound: float | None,
    silu_gate: bool,
    eps: float,
) -> tuple[Array, KdaState]:
    """Computes `gated_kda` with the given implementation of the recurrence."""
    q, k, v, decay, beta, gate = (zero_from(sequences.boundaries[-1], x).astype(jnp.float32) for x in inputs)
    tokens, key_heads, key = q.shape
    joined = jnp.concatenate([q, k, v.reshape(tokens, key_heads, -1)], axis=-1)
    windows, history = sequences.windows(joined, state.history)
    convolved = jax.nn.silu(sum(tap * x for tap, x in zip(weights.taps, windows, strict=True)))
    q, k, v = jnp.split(convolved, [key, 2 * key], axis=-1)
    q, k = (jnp.repeat(x, gate.shape[1] // key_heads, axis=1) for x in (l2_norm(q) * key**-0.5, l2_norm(k)))
    decay = jnp.broadcast_to(log_decay(decay, weights, lower_bound), q.shape)
    start = sequences.boundaries, sequences.load(state.recurrent)
    out, recurrent = recurrence(q, k, v.reshape(gate.shape), decay, jax.nn.sigmoid(beta), *start)
    out = rms_normalise(out, weights.gain, eps) * (jax.nn.silu if silu_gate else jax.nn.sigmoid)(gate)
    return out.astype(inputs.v.dtype), KdaState(sequences.save(state.recurrent, recurrent), history)


def l2_norm(x: Array) -> Array:
    return x * lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + _L2_EPS)
