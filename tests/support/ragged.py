"""`lax.ragged_all_to_all` for CPUs, which lack it, from the pseudocode in JAX's documentation.

Only the lowering is replaced, so JAX's own rules for its derivatives run.
"""

import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir


def _emulated(
    operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name, axis_index_groups
):
    assert axis_index_groups is None and len(send_sizes) == lax.axis_size(axis_name)
    starts, sizes, offsets = (
        lax.all_to_all(x, axis_name, 0, 0, tiled=True) for x in (input_offsets, send_sizes, output_offsets)
    )
    within = jnp.arange(len(output))[:, None] - offsets
    is_written = (within >= 0) & (within < recv_sizes)
    sender = is_written.argmax(axis=1)
    rows = lax.all_gather(operand, axis_name)[
        sender, starts[sender] + jnp.arange(len(output)) - offsets[sender]
    ]
    result = jnp.where(is_written.any(axis=1, keepdims=True), rows, output)
    # What would be undefined on a device ruins the result.
    fits = (
        (starts >= 0) & (starts + sizes <= len(operand)) & (offsets >= 0) & (offsets + sizes <= len(output))
    )
    is_valid = (fits & (sizes == recv_sizes) & (sizes >= 0)).all() & (is_written.sum(axis=1) <= 1).all()
    return jnp.where(is_valid, result, 111)


def emulate():
    lowering = mlir.lower_fun(_emulated, multiple_results=False)
    mlir.register_lowering(lax.ragged_all_to_all_p, lowering, platform="cpu")
