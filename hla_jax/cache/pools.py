"""Sizes and reserves the cache's arrays. Their shapes are compiled in, so they never grow."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from hla_jax import memory
from hla_jax.cache.limits import CONTEXT_LIMIT
from hla_jax.layers.model import Model
from hla_jax.layers.step import CacheSize
from pallas_kernels.backends import LOOP_FREE
from pallas_kernels.pages import reserve, reserving_is_free

_SMALL_POOL = 256 << 20


def cache_bytes(model: Model, size: CacheSize) -> int:
    return sum(math.prod(a.shape) * a.dtype.itemsize for a in jax.tree.leaves(model.describe_cache(size)))


def size_cache(model: Model, slots: int, page_size: int, tokens: int | None, weight_bytes: int) -> CacheSize:
    """The cache that fits beside weights that are yet to be loaded."""
    dtype = _pool_dtype(model)
    states = cache_bytes(model, CacheSize(slots, 0, page_size, dtype))
    page = cache_bytes(model, CacheSize(0, 1, page_size, dtype))
    free = memory.device_bytes()
    memory.require_room("the model's weights", weight_bytes, free)
    if tokens is None:
        # The other half is for activations, and for whatever else the process does.
        budget = (free - weight_bytes - states) // 2
        if jax.default_backend() == "cpu" and not reserving_is_free():
            budget = min(budget, max(_SMALL_POOL, weight_bytes // 10))
        usable = min(slots * -(-model.config.max_positions // page_size), (2**31 - 1) // page_size)
        if model.backend == LOOP_FREE:
            usable = min(usable, -(-CONTEXT_LIMIT // page_size))
        pages = max(1, min(usable, _rounded_down(budget // page) if page else usable))
    else:
        pages = -(-tokens // page_size)
    memory.require_room(
        f"the weights, the state of {slots:,} sequences and a cache of {pages * page_size:,} tokens",
        weight_bytes + states + pages * page,
        free,
        "lower max_sequences or device_tokens",
    )
    return CacheSize(slots, pages, page_size, dtype)


def _pool_dtype(model: Model) -> DTypeLike:
    if model.dtype != "bfloat16":
        return jnp.float32
    # On a CPU, XLA copies a BF16 pool to write one row. The loop-free backend cannot reinterpret bits.
    return jnp.uint16 if jax.default_backend() == "cpu" and model.backend != LOOP_FREE else jnp.bfloat16


def _rounded_down(count: int) -> int:
    """To a power of two, so that the next run has the same shapes and finds them compiled."""
    return 1 << max(1, count).bit_length() - 1


def reserve_cache(model: Model, size: CacheSize) -> list[Any]:
    new = jnp.zeros if model.backend == LOOP_FREE else reserve  # which may be a custom call
    return jax.tree.map(lambda shape: new(shape.shape, shape.dtype), model.describe_cache(size))
