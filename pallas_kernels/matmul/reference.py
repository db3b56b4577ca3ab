"""Reference matmuls: unpack the weights, then multiply in float32."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.arithmetic import einsum, zero_from
from pallas_kernels.matmul.activation import Activation
from pallas_kernels.matmul.formats import Weight, unpacked
from pallas_kernels.matmul.int8_inputs import inputs_for


def matmul(x: Array, weight: Weight, rows: Array) -> Array:
    x = inputs_for(weight, zero_from(rows, x).astype(jnp.float32))
    return einsum("t...i,...oi->t...o", x, unpacked(weight).astype(jnp.float32))


def matmuls(x: Array, weights: tuple[Weight, ...], rows: Array) -> tuple[Array, ...]:
    return tuple(matmul(x, weight, rows) for weight in weights)


def grouped_matmul(x: Array, weights: Weight, boundaries: Array) -> Array:
    def add_group(out: Array, group: tuple[Weight, Array, Array]) -> tuple[Array, None]:
        weight, start, end = group
        row = jnp.arange(len(x))[:, None]
        return jnp.where((start <= row) & (row < end), matmul(x, weight, end), out), None

    out = jnp.zeros((len(x), weights.shape[1]), jnp.float32)
    return lax.scan(add_group, out, (weights, boundaries[:-1], boundaries[1:]))[0]


def gated_mlp(
    x: Array, gate: Weight, up: Weight, down: Weight, rows: Array, *, activation: Activation
) -> Array:
    return matmul(activation(matmul(x, gate, rows), matmul(x, up, rows)), down, rows)


def routed_mlp(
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
    def add_expert(out: Array, expert: tuple[Array, tuple[Weight, Weight, Weight]]) -> tuple[Array, None]:
        chosen = experts == expert[0]
        share = jnp.sum(jnp.where(chosen, shares, 0), axis=1, keepdims=True)
        output = share * gated_mlp(x, *expert[1], rows, activation=activation)
        return out + jnp.where(chosen.any(axis=1, keepdims=True), output, 0), None

    out = jnp.zeros((len(x), down.shape[1]), jnp.float32)
    return zero_from(rows, lax.scan(add_expert, out, (jnp.arange(gate.shape[0]), (gate, up, down)))[0])
