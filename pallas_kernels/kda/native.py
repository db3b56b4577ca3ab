"""Calls into native.cc and backward.cc."""

from jaxtyping import Array

from pallas_kernels.cpu.library import Library, as_float32, as_stored, floats, stored_like
from pallas_kernels.kda.gates import KdaInputs, KdaState, KdaWeights
from pallas_kernels.sequences import Sequences


def kda(
    library: Library,
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    boundaries: Array,
    states: Array,
) -> tuple[Array, Array]:
    arguments = (*as_float32(q, k, v, log_decay, beta), boundaries, states)
    out, states = library.call("kda", (floats(*v.shape), floats(*states.shape)), *arguments, aliases={6: 1})
    return out.astype(v.dtype), states


def gated_kda(
    library: Library,
    inputs: KdaInputs,
    weights: KdaWeights,
    state: KdaState,
    sequences: Sequences,
    *,
    lower_bound: float | None,
    silu_gate: bool,
    eps: float,
) -> tuple[Array, KdaState]:
    q, k, v, decay, beta, gate = inputs
    layout = sequences.boundaries, sequences.past, sequences.slots
    read = *as_stored(q, k, v), *as_float32(decay, beta), *as_stored(gate, *weights), *layout
    out, *advanced = library.call(
        "gated_kda",
        [stored_like(v.dtype, *v.shape), *(floats(*x.shape) for x in state)],
        *read,
        *state,
        aliases={len(read): 1, len(read) + 1: 2},
        lower_bound=float(lower_bound or 0),
        silu_gate=silu_gate,
        eps=float(eps),
    )
    return out.astype(v.dtype), KdaState(*advanced)


def kda_gradients(
    library: Library, by_token: list[Array], boundaries: Array, states: Array, cotangents: tuple[Array, Array]
) -> list[Array]:
    """Returns the gradients of q, k, v, the log-decay and beta, and then that of the states."""
    results = [floats(*x.shape) for x in (*by_token, states)]
    arguments = *as_float32(*by_token), boundaries, states, *as_float32(*cotangents)
    return library.call("kda_backward", results, *arguments)
