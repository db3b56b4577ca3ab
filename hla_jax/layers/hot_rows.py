"""Attention's cached rows: either all on the device, or a buffer that the runner fills on demand."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from hla_jax.layers.cache_size import CacheSize
from hla_jax.layers.step import Flow, Step
from hla_jax.layers.weights import Axis
from pallas_kernels.pages import as_stored


class HotRows(NamedTuple):
    """In place of a pool. Its rows lie in no order, and only the runner knows whose they are."""

    pool: Any


def describe_rows(size: CacheSize, *row: int | Axis) -> Any:
    return size.pool(*row) if size.hot_pages is None else HotRows(size.hot_pool(*row))


def with_rows(cache: Any, rows: Array, by_head: bool, step: Step) -> tuple[Flow, Any]:
    """Stores the step's rows, or hands them to the runner. `by_head` if devices share out their heads."""
    if not isinstance(cache, HotRows):
        return {}, step.write_rows(cache, rows)
    return {"new_rows": as_stored(step.all_heads(rows) if by_head else rows, cache.pool.dtype)}, cache


def attention(q: Array, cache: Any, flow: Flow, step: Step, **options: Any) -> Array:
    if isinstance(cache, HotRows):
        return flow["attended"][0].astype(q.dtype)
    return step.attention(q, cache, **options)


def one_pass(q: Array, cache: HotRows, flow: Flow, step: Step, **options: Any) -> Flow:
    """Attention over the buffer's rows in flow["picks"], merged with that of the earlier passes."""
    out, log_total = step.partial_attention(q, cache.pool, selected=flow["picks"], **options)
    if "attended" not in flow:
        return {"attended": (out.astype(jnp.float32), log_total)}
    earlier, earlier_total = flow["attended"]
    gap = log_total - earlier_total
    merged = jax.nn.sigmoid(gap)[..., None] * out + jax.nn.sigmoid(-gap)[..., None] * earlier
    return {"attended": (merged, jnp.logaddexp(log_total, earlier_total))}
