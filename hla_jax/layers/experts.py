"""Runs one device's routed experts: as one operator, or product by product if a stack is not `fusable`."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.layers.weights import Weight, format_of, operand
from pallas_kernels.matmul.xla import by_expert
from pallas_kernels.sequences import row_count


def sum_of_experts(
    x: Float[Array, "tokens inner"],
    stacks: tuple[Weight, Weight, Weight],
    ids: Int[Array, "tokens active"],
    weights: Float[Array, "tokens active"],
    *,
    activation: pk.Activation,
    rows: Int[Array, ""] | None,
    backend: str,
    dtype: DTypeLike | None = None,
) -> Float[Array, "tokens inner"]:
    """Computes `pallas_kernels.routed_mlp` for `stacks` of gate, up and down in any format."""
    if all(format_of(stack).fusable for stack in stacks):
        arrays = x, *map(operand, stacks), ids, weights
        return pk.routed_mlp(*arrays, activation=activation, rows=rows, dtype=dtype, backend=backend)

    # Each pair of a token and a pick gets a row, sorted by expert. Padding and id -1 come last, and give 0.
    gate, up, down = map(format_of, stacks)
    order, boundaries = by_expert(ids, row_count(rows, x), gate.shape[0])

    def matmul(inputs: Array, stack: Array) -> Array:
        return pk.grouped_matmul(inputs, stack, boundaries, backend=backend).astype(jnp.float32)

    inputs = x[order // ids.shape[1]]
    hidden = activation(gate.multiply(inputs, matmul), up.multiply(inputs, matmul))
    # The weights go before the last product, and the sum has a fixed order, so no batch changes the bits.
    shares = jnp.where(jnp.arange(ids.size) < boundaries[-1], weights.ravel()[order], 0)
    outputs = down.multiply((hidden * shares[:, None]).astype(x.dtype), matmul)
    first, *others = jnp.unstack(outputs[jnp.argsort(order).reshape(ids.shape)], axis=1)
    return sum(others, first).astype(dtype or x.dtype)
