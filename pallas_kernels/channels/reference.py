"""Reference split and join of channels."""

import jax.numpy as jnp
from jaxtyping import Array


def split_channels(x: Array, *, at: int) -> tuple[Array, Array]:
    return x[..., :at], x[..., at:]


def join_channels(first: Array, second: Array) -> Array:
    return jnp.concatenate([first, second], axis=-1)
