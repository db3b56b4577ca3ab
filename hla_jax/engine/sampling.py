"""Samples tokens on the device, one row at a time, so that no row depends on its batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from hla_jax.engine.logits_processor import LogitsProcessor, ProcessorInputs, process
from hla_jax.engine.sampling_params import MAX_TOP_LOGPROBS, SamplingParams


class SamplingMetadata(NamedTuple):
    temperature: Any = 0.0
    top_k: Any = 0
    top_p: Any = 1.0
    min_p: Any = 0.0
    key: Any = (0, 0)
    draw: Any = 0  # the index of this token among those that the request generates
    forced: Any = -1  # a token to score instead of sampling one
    alternatives: Any = 0
    processor: Any = None  # a `LogitsProcessor`, if the request has penalties, biases or a constraint

    @property
    def is_plain(self) -> bool:
        """Whether these columns are all greedy, and want no alternatives."""
        return not (self.temperature.any() or self.alternatives.any())


class SamplerOutput(NamedTuple):
    """One row's result. Log-probabilities are the model's own, before any option changes its logits."""

    token: Any
    logprob: Any
    finite: Any
    top_tokens: Any
    top_logprobs: Any

    def row(self, index: int) -> "SamplerOutput":
        """Picks one row's result from those of a batch."""
        return SamplerOutput._make(column[index] for column in self)


_DTYPES = np.float32, np.int32, np.float32, np.float32, np.uint32, np.int32, np.int32, np.int32


class Samples:
    """Dispatches the sampling of a row for each of the `choices`. Further rows of `logits` are padding."""

    def __init__(self, logits: Float[Array, "rows vocab"], choices: Sequence[SamplingMetadata]) -> None:
        self._count, self._processed = len(choices), dict[int, SamplerOutput]()
        self._batch: SamplerOutput | None = None
        for row, choice in enumerate(choices):
            if choice.processor:
                self._processed[row] = sample_processed(logits, row, choice)
        if len(self._processed) < len(choices):
            padded = [SamplingMetadata() if each.processor else each for each in choices]
            columns = as_columns(padded + [SamplingMetadata()] * (len(logits) - len(choices)))
            self._batch = _sample_rows(logits, columns, np.int32(len(choices)), columns.is_plain)

    @property
    def tokens(self) -> Int[Array, " rows"] | None:
        """The tokens on the device, unless a row has a processor."""
        return self._batch.token if self._batch and not self._processed else None

    def wait(self) -> list[SamplerOutput]:
        batch: Any = self._batch and SamplerOutput._make(map(np.asarray, self._batch))
        processed = self._processed and jax.device_get(self._processed)
        return [processed.get(row) or batch.row(row) for row in range(self._count)]


def sample(logits: Float[Array, "rows vocab"], choices: Sequence[SamplingMetadata]) -> list[SamplerOutput]:
    return Samples(logits, choices).wait()


def sample_processed(logits: Float[Array, "rows vocab"], row: int, choice: SamplingMetadata) -> SamplerOutput:
    """Dispatches the sampling of one row whose `choice` has a processor."""
    inputs = choice.processor.inputs(logits)
    sampled, counts = _sample_processed(logits, np.int32(row), _as_arrays(choice), inputs)
    choice.processor.keep(counts)
    return sampled


def kinds_of_choice() -> list[SamplingMetadata]:
    """Returns a choice for each program of the sampler."""
    processor = LogitsProcessor(SamplingParams(), [], 0)
    return [SamplingMetadata(), SamplingMetadata(temperature=1.0), SamplingMetadata(processor=processor)]


def warm_up(logits: Float[Array, "rows vocab"]) -> None:
    """Compiles every program that `sample` can run on logits of this shape."""
    for choice in kinds_of_choice():
        sample(logits, [choice])


def as_columns(choices: Sequence[SamplingMetadata]) -> SamplingMetadata:
    return _as_arrays(zip(*choices, strict=True))


def _as_arrays(fields: Any) -> SamplingMetadata:
    """Converts each field but the processor, which stays on the host."""
    return SamplingMetadata(*map(np.array, fields, _DTYPES))


def sample_rows(
    logits: Array,
    choices: SamplingMetadata,
    count: Array,
    plain: bool,
    scores_of: Callable[[Array, Array], Array] = lambda index, row: row,
) -> SamplerOutput:
    """Samples the first `count` rows, inside a program. `plain` is only for choices that are `is_plain`."""
    rows, top = len(logits), min(MAX_TOP_LOGPROBS, logits.shape[1])

    def one(index: Array, results: SamplerOutput) -> SamplerOutput:
        row, choice = logits[index], jax.tree.map(lambda column: column[index], choices)
        return jax.tree.map(
            lambda old, x: old.at[index].set(x),
            results,
            _sample_row(row, scores_of(index, row), choice, plain),
        )

    scalars = [jnp.zeros(rows, dtype) for dtype in (jnp.int32, jnp.float32, bool)]
    tops = [jnp.zeros((rows, top), dtype) for dtype in (jnp.int32, jnp.float32)]
    return lax.fori_loop(0, count, one, SamplerOutput(*scalars, *tops))


_sample_rows = jax.jit(sample_rows, static_argnums=3)


@jax.jit
def _sample_processed(
    logits: Array, index: Array, choice: SamplingMetadata, inputs: ProcessorInputs
) -> tuple[SamplerOutput, Array]:
    scores, counts = process(logits[index], inputs)
    return _sample_row(logits[index], scores, choice, plain=False), counts


def _sample_row(row: Array, scores: Array, choice: SamplingMetadata, plain: bool) -> SamplerOutput:
    """Picks a token by `scores`, and gives its log-probability by the model's `row`.

    `plain` leaves out what greedy decoding does not need, which is most of the compile time.
    """
    top, likeliest = min(MAX_TOP_LOGPROBS, len(row)), _argmax(scores)
    token, peak = likeliest, row[likeliest] if scores is row else row.max()
    log_total = jnp.log(jnp.sum(jnp.exp(row - peak)))
    best = none = [jnp.zeros(top, jnp.float32), jnp.zeros(top, jnp.int32)]
    if not plain:
        draw = functools.partial(_draw, scores, scores[likeliest], choice)
        token = lax.cond(choice.temperature > 0, draw, lambda: likeliest)
        best = lax.cond(choice.alternatives > 0, lambda: list(lax.top_k(row, top)), lambda: none)
    token = jnp.where(choice.forced >= 0, choice.forced, token)
    logprob, finite = row[token] - peak - log_total, jnp.isfinite(row).all()
    return SamplerOutput(token, logprob, finite, best[1], best[0] - peak - log_total)


def _argmax(row: Array) -> Array:
    """Returns the index of the first highest value. On a CPU this is three times as fast as `jnp.argmax`."""
    return jnp.where(row == row.max(), jnp.arange(len(row), dtype=jnp.int32), len(row) - 1).min()


def _draw(row: Array, peak: Array, choice: SamplingMetadata) -> Array:
    scaled = (row - peak) / choice.temperature
    bits = lax.bitcast_convert_type(row, jnp.uint32)
    rank = jnp.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))  # orders as the logits do
    kept = rank >= _threshold(rank, jnp.ones_like(row), choice.top_k, choice.top_k > 0)
    mass = jnp.where(kept, jnp.exp(scaled), 0)
    kept &= rank >= _threshold(rank, mass, jnp.maximum(choice.top_p * mass.sum(), 1), choice.top_p < 1)
    kept &= scaled >= jnp.log(choice.min_p)
    key = jax.random.fold_in(jax.random.wrap_key_data(choice.key, impl="threefry2x32"), choice.draw)
    noise = jax.random.gumbel(key, row.shape, jnp.float32)
    return jnp.argmax(jnp.where(kept, scaled + noise, -jnp.inf)).astype(jnp.int32)


def _threshold(rank: Array, mass: Array, wanted: Array, applies: Array) -> Array:
    """Finds the highest rank with `wanted` mass at or above it, bit by bit, since sorting is slower."""

    def try_bit(index: Array, found: Array) -> Array:
        higher = found | np.uint32(1 << 31) >> index.astype(jnp.uint32)
        return jnp.where(jnp.sum(jnp.where(rank >= higher, mass, 0)) >= wanted, higher, found)

    return lax.fori_loop(0, jnp.where(applies, 32, 0), try_bit, jnp.uint32(0))
