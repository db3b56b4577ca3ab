"""Calls into native.cc."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.cpu.library import Library, as_stored, floats, used_rows
from pallas_kernels.matmul.activation import Activation
from pallas_kernels.matmul.formats import Fp8, Mxfp4, Weight

# The hidden values of an MLP that are held at once, and the rows of one block of the kernel.
WAVE_VALUES, BLOCK_ROWS = 1 << 22, 128


def _parts(*weights: Weight) -> list[Array]:
    """Each weight's values and scales."""
    none = jnp.zeros(0, jnp.uint8)
    pairs = ((w.packed, w.scale) if isinstance(w, Mxfp4 | Fp8) else (*as_stored(w), none) for w in weights)
    return [part for pair in pairs for part in pair]


def _blocks(*weights: Weight) -> tuple[int, ...]:
    return tuple(side for w in weights for side in (w.block if isinstance(w, Fp8) else (0, 0)))


def grouped_matmul(library: Library, x: Array, weights: Weight, boundaries: Array) -> Array:
    result = floats(*x.shape[:-1], weights.shape[-2])
    by_head = (x[:, None] if x.ndim == 2 else x).astype(jnp.float32)
    return library.call("matmul", result, by_head, *_parts(weights), boundaries, blocks=_blocks(weights))


def matmul(library: Library, x: Array, weight: Weight, rows: Array) -> Array:
    return grouped_matmul(library, x, weight, used_rows(rows))


def _mlp(
    library: Library,
    kernel: str,
    x: Array,
    weights: tuple[Weight, ...],
    activation: Activation,
    rows: Array,
    *routing: Array,
) -> Array:
    outputs, hidden = weights[-1].shape[-2:]
    pairs = routing[0].size if routing else len(x)
    wave = min(pairs, BLOCK_ROWS * max(1, WAVE_VALUES // hidden // BLOCK_ROWS))
    out, _ = library.call(
        kernel,
        (floats(len(x), outputs), floats(wave, hidden)),
        x.astype(jnp.float32),
        *_parts(*weights),
        used_rows(rows),
        *routing,
        blocks=_blocks(*weights),
        gate_cap=float(activation.gate_cap or 0),
        up_cap=float(activation.up_cap or 0),
        limit=float(activation.limit or 0),
    )
    return out


def gated_mlp(
    library: Library, x: Array, gate: Weight, up: Weight, down: Weight, rows: Array, *, activation: Activation
) -> Array:
    return _mlp(library, "mlp", x, (gate, up, down), activation, rows)


def routed_mlp(
    library: Library,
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
    return _mlp(library, "experts", x, (gate, up, down), activation, rows, experts, shares)
