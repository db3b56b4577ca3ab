"""Reference cache writes."""

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.arithmetic import zero_from
from pallas_kernels.cache.rotary import rotate
from pallas_kernels.pages import Pool, write_rows
from pallas_kernels.sequences import Sequences


def rotated_rows(
    q: Array, k: Array, v: Array, frequencies: Array, sequences: Sequences, *, scale: float
) -> tuple[Array, Array]:
    """Returns the turned queries, and the rows for the cache."""
    angles = sequences.locate(len(q))[1][:, None].astype(jnp.float32) * frequencies
    q, k = rotate(q, angles, scale), rotate(k, angles, scale)
    return zero_from(sequences.boundaries[-1], q), jnp.concatenate([k, v], axis=-1)


def rotate_and_cache(
    q: Array, k: Array, v: Array, frequencies: Array, pool: Pool, sequences: Sequences, *, scale: float
) -> tuple[Array, Pool]:
    q, rows = rotated_rows(q, k, v, frequencies, sequences, scale=scale)
    return q, write_rows(pool, rows, sequences)
