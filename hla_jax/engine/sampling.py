"""Samples tokens on the device, one row at a time, so that no row depends on its batch."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from hla_jax.engine.options import MAX_TOP_LOGPROBS


class SamplingMetadata(NamedTuple):
    temperature: Any = 0.0
    top_k: Any = 0
    top_p: Any = 1.0
    key: Any = (0, 0)
    draw: Any = 0  # the index of this token among those that the request generates
    forced: Any = -1  # a token to score instead of sampling one
    alternatives: Any = 0


class SamplerOutput(NamedTuple):
    """One row's result. Log-probabilities are the model's own, before temperature, top-k and top-p."""

    token: Any
    logprob: Any
    finite: Any
    top_tokens: Any
    top_logprobs: Any


_DTYPES = SamplingMetadata(np.float32, np.int32, np.float32, np.uint32, np.int32, np.int32, np.int32)


def sample(logits: Float[Array, "rows vocab"], choices: Sequence[SamplingMetadata]) -> list[SamplerOutput]:
    """Returns one result for each of the `choices`. Further rows of `logits` are padding."""
    padded = [*choices, *[SamplingMetadata()] * (len(logits) - len(choices))]
    columns = SamplingMetadata._make(map(np.array, zip(*padded, strict=True), _DTYPES))
    plain = not (columns.temperature.any() or columns.alternatives.any())
    results = jax.device_get(_sample_rows(logits, columns, np.int32(len(choices)), plain))
    return [SamplerOutput._make(column[row] for column in results) for row in range(len(choices))]


@functools.partial(jax.jit, static_argnums=3)
def _sample_rows(logits: Array, choices: SamplingMetadata, count: Array, plain: bool) -> SamplerOutput:
    """`plain` leaves out what greedy decoding does not need, which is most of the compile time."""
    rows, top = len(logits), min(MAX_TOP_LOGPROBS, logits.shape[1])

    def one(index: Array, results: SamplerOutput) -> SamplerOutput:
        row, choice = logits[index], SamplingMetadata._make(column[index] for column in choices)
        token = jnp.argmax(row).astype(jnp.int32)
        peak = row[token]
        log_total = jnp.log(jnp.sum(jnp.exp(row - peak)))
        best = none = [jnp.zeros(top, jnp.float32), jnp.zeros(top, jnp.int32)]
        if not plain:
            token = lax.cond(choice.temperature > 0, lambda: _draw(row, peak, choice), lambda: token)
            best = lax.cond(choice.alternatives > 0, lambda: list(lax.top_k(row, top)), lambda: none)
        token = jnp.where(choice.forced >= 0, choice.forced, token)
        logprob, finite = row[token] - peak - log_total, jnp.isfinite(row).all()
        new = token, logprob, finite, best[1], best[0] - peak - log_total
        return SamplerOutput._make(old.at[index].set(x) for old, x in zip(results, new, strict=True))

    scalars = [jnp.zeros(rows, dtype) for dtype in (jnp.int32, jnp.float32, bool)]
    tops = [jnp.zeros((rows, top), dtype) for dtype in (jnp.int32, jnp.float32)]
    return lax.fori_loop(0, count, one, SamplerOutput(*scalars, *tops))


def _draw(row: Array, peak: Array, choice: SamplingMetadata) -> Array:
    scaled = (row - peak) / choice.temperature
    bits = lax.bitcast_convert_type(row, jnp.uint32)
    rank = jnp.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))  # orders as the logits do
    kept = rank >= _threshold(rank, jnp.ones_like(row), choice.top_k, choice.top_k > 0)
    mass = jnp.where(kept, jnp.exp(scaled), 0)
    kept &= rank >= _threshold(rank, mass, jnp.maximum(choice.top_p * mass.sum(), 1), choice.top_p < 1)
    key = jax.random.fold_in(jax.random.wrap_key_data(choice.key, impl="threefry2x32"), choice.draw)
    noise = jax.random.gumbel(key, row.shape, jnp.float32)
    return jnp.argmax(jnp.where(kept, scaled + noise, -jnp.inf)).astype(jnp.int32)


def _threshold(rank: Array, mass: Array, wanted: Array, applies: Array) -> Array:
    """Finds the highest rank with `wanted` mass at or above it, bit by bit, since sorting is slower."""

    def try_bit(index: Array, found: Array) -> Array:
        higher = found | np.uint32(1 << 31) >> index.astype(jnp.uint32)
        return jnp.where(jnp.sum(jnp.where(rank >= higher, mass, 0)) >= wanted, higher, found)

    return lax.fori_loop(0, jnp.where(applies, 32, 0), try_bit, jnp.uint32(0))
