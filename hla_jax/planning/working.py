"""Estimates a device's working memory for a step, as the most that any sublayer takes."""

from hla_jax.config import AttentionResiduals, HyperConnections, MlpConfig, ModelConfig, MoeConfig
from hla_jax.engine.buckets import HEAD_ROWS
from hla_jax.layers.cost import FLOAT_BYTES, StepShape
from hla_jax.layers.mixer import cost_of
from sharding.experts import capacity

_WAVE_ROWS = {"native": 1024, "tpu": 4096}  # (token, expert) pairs at once; other backends hold all


def working_bytes(config: ModelConfig, step: StepShape, backend: str, itemsize: int) -> int:
    """`itemsize` is the size of an activation."""
    sorted_logits = min(step.sequences, HEAD_ROWS[-1]) * config.vocab_size * FLOAT_BYTES * 4
    needs: list[float] = [sorted_logits]
    for layer in set(config.layers):
        needs += (
            cost_of(layer.mixer).working_bytes(step, backend, itemsize),
            _feed_forward(layer.feed_forward, config.width, step, backend, itemsize),
        )
    return int(_stream_copies(config) * step.rows * config.width * FLOAT_BYTES + max(needs))


def _stream_copies(config: ModelConfig) -> int:
    """Counts the residual stream's running sums, and a sublayer's input and output."""
    if isinstance(config.residuals, HyperConnections):
        return 3 * config.residuals.streams + 2
    if isinstance(config.residuals, AttentionResiduals):
        return -(-len(config.layers) // config.residuals.block_layers) + 3
    return 3


def _feed_forward(
    part: MlpConfig | MoeConfig, width: int, step: StepShape, backend: str, itemsize: int
) -> float:
    if isinstance(part, MlpConfig):
        return (
            step.rows * part.width / step.degrees.attn_tp * (itemsize + 2 * FLOAT_BYTES * (backend == "tpu"))
        )
    inner, devices, tokens = part.latent_width or width, step.degrees.parts("experts"), step.tokens
    if step.split and devices > 1:
        tokens = devices * capacity(tokens // devices, part.active, devices)
    pairs = min(tokens * part.active, _WAVE_ROWS.get(backend, tokens * part.active))
    pair_bytes = inner * FLOAT_BYTES + (inner + part.expert.width) * itemsize
    return pairs * pair_bytes + tokens * inner * (itemsize + FLOAT_BYTES)
