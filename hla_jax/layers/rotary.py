"""Rotary position embedding."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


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
    # Otherwise XLA fuses either product into the sum, by the number of tokens, and so rounds differently.
    a_sin, b_sin = lax.optimization_barrier((a * sin, b * sin))
    turned = jnp.stack([a * cos - b_sin, b * cos + a_sin], axis=-1 if interleaved else -2)
    return jnp.concatenate([turned.reshape(turning.shape).astype(x.dtype), still], axis=-1)
