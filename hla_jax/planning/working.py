"""Estimates a device's working memory for a step, as the most that any sublayer takes."""

from collections.abc import Iterable

from hla_jax.config import (
    HyperConnections,
    LayerConfig,
    MlpConfig,
    ModelConfig,
    MoeConfig,
)
from hla_jax.engine.buckets import HEAD_ROWS
from hla_jax.layers.cost import FLOAT_BYTES, StepShape
from hla_jax.layers.mixer import cost_of
from hla_jax.planning.traffic import dispatched_tokens, stream_bytes
from sharding.degrees import Degrees
from sharding.experts import capacity

_WAVE_ROWS = {"native": 1024, "tpu": 4096}  # (token, expert) pairs at once; other backends hold all


def working_bytes(
    config: ModelConfig,
    layers: Iterable[LayerConfig],
    step: StepShape,
    backend: str,
    itemsize: int,
    drafted_rows: int = 0,
) -> int:
    """`layers` has each kind of the model's layers, and `itemsize` is the size of an activation."""
    rows = step.sequences + drafted_rows
    rows = min(rows, HEAD_ROWS[-1]) if _samples_in_blocks(step.degrees, backend) else rows
    sorted_logits = rows * config.vocab_size * FLOAT_BYTES * 4
    needs: list[float] = [sorted_logits]
    for layer in layers:
        needs += (
            cost_of(layer.mixer).working_bytes(step, backend, itemsize),
            _feed_forward(layer.feed_forward, config.width, step, backend, itemsize),
        )
    # Beside the stream are a sublayer's input and output. Hyper-connections mix it into two more copies.
    streams = 3 if isinstance(config.residuals, HyperConnections) else 1
    return int(streams * stream_bytes(config, step) + 2 * step.rows * config.width * FLOAT_BYTES + max(needs))


def penalty_table_bytes(config: ModelConfig, degrees: Degrees, backend: str, slots: int) -> int:
    """Counts the sampler's bias and count of each token, which stay from the first request with penalties."""
    return 0 if _samples_in_blocks(degrees, backend) else slots * config.vocab_size * 2 * FLOAT_BYTES


def _samples_in_blocks(degrees: Degrees, backend: str) -> bool:
    """Only one CPU device takes the head's rows a few at a time."""
    return backend == "native" and degrees.devices == 1


def _feed_forward(
    part: MlpConfig | MoeConfig, width: int, step: StepShape, backend: str, itemsize: int
) -> float:
    if isinstance(part, MlpConfig):
        return (
            step.rows * part.width / step.degrees.attn_tp * (itemsize + 2 * FLOAT_BYTES * (backend == "tpu"))
        )
    inner, devices, tokens = part.latent_width or width, step.degrees.parts("experts"), step.tokens
    if own := dispatched_tokens(step):
        tokens = devices * capacity(own, part.active, devices)
    pairs = min(tokens * part.active, _WAVE_ROWS.get(backend, tokens * part.active))
    pair_bytes = inner * FLOAT_BYTES + (inner + part.expert.width) * itemsize
    return pairs * pair_bytes + tokens * inner * (itemsize + FLOAT_BYTES)
