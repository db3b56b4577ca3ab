"""The model's Flax modules. docs/model.md has their equations, and `layer.py` is the place to start."""

from hla_jax.layers import attention, feed_forward, kda, latent_attention  # noqa: F401 (they register)
