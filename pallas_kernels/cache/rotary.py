"""Rotary position embedding (RoPE)."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.arithmetic import rounded


def rotate(
    x: Float[Array, "tokens heads width"],
    angles: Float[Array, "tokens pairs"],
    scale: float = 1.0,
    interleaved: bool = False,
) -> Float[Array, "tokens heads width"]:
    """Turns the first pairs of channels: `i` with `pairs + i`, or if `interleaved`, neighbours."""
    pairs = angles.shape[1]
    cos, sin = scale * jnp.cos(angles)[:, None], scale * jnp.sin(angles)[:, None]
    turning, still = x[..., : 2 * pairs], x[..., 2 * pairs :]
    a, b = (turning[..., ::2], turning[..., 1::2]) if interleaved else jnp.split(turning, 2, axis=-1)
    sides = rounded(a * cos) - rounded(b * sin), rounded(b * cos) + rounded(a * sin)
    turned = jnp.stack(sides, axis=-1 if interleaved else -2)
    return jnp.concatenate([turned.reshape(turning.shape).astype(x.dtype), still], axis=-1)
