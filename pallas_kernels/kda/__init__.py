"""Kimi Delta Attention: a delta rule whose state decays per key channel."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from pallas_kernels.dispatch import MIXER_OUTPUT, Backward, Operator
from pallas_kernels.errors import require_shape
from pallas_kernels.kda.gates import KdaInputs, KdaState, KdaWeights
from pallas_kernels.sequences import Sequences, require_boundaries

RECURRENCE = Operator(__name__, "kda", Backward(MIXER_OUTPUT))
_GATED = Operator(__name__, "gated_kda", Backward(MIXER_OUTPUT))


def kda(
    q: Float[Array, "tokens heads key"],
    k: Float[Array, "tokens heads key"],
    v: Float[Array, "tokens heads value"],
    log_decay: Float[Array, "tokens heads key"],
    beta: Float[Array, "tokens heads"],
    backend: str = "auto",
    *,
    boundaries: ArrayLike | list[int] | None = None,
    initial_state: Float[Array, "sequences heads key value"] | None = None,
) -> tuple[Float[Array, "tokens heads value"], Float[Array, "sequences heads key value"]]:
    """Runs KDA's recurrence alone, without normalisation or scaling. Per head and token:

        S = exp(log_decay) * S;  S += beta * k (v - S^T k)^T;  out = S^T q

    `log_decay` may be anything from 0 to minus infinity. `boundaries` rise from 0 and cut the
    tokens into sequences; by default there is one. Returns the output, in `v`'s dtype, and each
    sequence's final state, in float32.
    """
    edges, state = validate_args(q, k, v, log_decay, beta, boundaries, initial_state)
    if len(q) == 0:
        return jnp.asarray(v), state
    return RECURRENCE(backend, q, k, v, log_decay, beta, edges, state)


def validate_args(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, boundaries: Any, initial_state: Array | None
) -> tuple[Array, Array]:
    """Validates the arguments of `kda`, and returns its boundaries and initial state."""
    require_shape("q", q, (None, None, None))
    tokens, heads, key = q.shape
    require_shape("k", k, q.shape)
    require_shape("log_decay", log_decay, q.shape)
    require_shape("v", v, (tokens, heads, None))
    require_shape("beta", beta, (tokens, heads))
    boundaries = [0, tokens] if boundaries is None else boundaries
    require_boundaries(boundaries, tokens)
    edges = jnp.asarray(boundaries, jnp.int32)
    require_shape("boundaries", edges, (max(2, edges.size),))
    shape = (len(edges) - 1, heads, key, v.shape[2])
    state = (
        jnp.zeros(shape, jnp.float32) if initial_state is None else jnp.asarray(initial_state, jnp.float32)
    )
    require_shape("initial_state", state, shape)
    return edges, state


def gated_kda(
    inputs: KdaInputs,
    weights: KdaWeights,
    state: KdaState,
    sequences: Sequences,
    *,
    lower_bound: float | None,
    eps: float,
    silu_gate: bool = False,
    backend: str = "auto",
) -> tuple[Float[Array, "tokens heads value"], KdaState]:
    """Runs a KDA layer between its projections: short convolution, gates, recurrence and output norm.

    The log-decay is `lower_bound * sigmoid(rate * z)`, or `-rate * softplus(z)` without a bound.
    The output's gate is a sigmoid, or SiLU. Returns the output, and `state` with the sequences'
    slots updated.
    """
    require_shape("q", inputs.q, (None, None, None))
    tokens, key_heads, key = inputs.q.shape
    require_shape("k", inputs.k, inputs.q.shape)
    require_shape("v", inputs.v, (tokens, None, None))
    _, heads, value = inputs.v.shape
    if heads % key_heads:
        raise ValueError(f"{heads} heads do not divide among {key_heads} key heads")
    decays, channels = 1 if inputs.decay.shape[-1] == 1 else key, 2 * key + heads // key_heads * value
    require_shape("decay", inputs.decay, (tokens, heads, decays))
    require_shape("beta", inputs.beta, (tokens, heads))
    require_shape("gate", inputs.gate, inputs.v.shape)
    require_shape("taps", weights.taps, (None, key_heads, channels))
    require_shape("log_rate", weights.log_rate, (heads,))
    require_shape("decay_bias", weights.decay_bias, (heads, decays))
    require_shape("gain", weights.gain, (value,))
    require_shape("recurrent", state.recurrent, (None, heads, key, value))
    history_shape = len(state.recurrent), len(weights.taps) - 1, key_heads, channels
    require_shape("history", state.history, history_shape)
    if any(part.dtype != jnp.float32 for part in state):
        raise ValueError("KDA's state must be float32")
    if lower_bound is not None and not lower_bound < 0:
        raise ValueError(f"lower_bound must be negative or None, not {lower_bound}")
    if tokens == 0:
        return jnp.asarray(inputs.v), state
    options = {"lower_bound": lower_bound, "silu_gate": silu_gate, "eps": eps}
    return _GATED(backend, inputs, weights, state, sequences.checked(tokens), **options)
