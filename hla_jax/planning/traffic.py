"""The bytes that a device sends in one layer of a step, with ring collectives."""

from collections import Counter

from hla_jax.config import AttentionResiduals, HyperConnections, LayerConfig, ModelConfig, MoeConfig
from hla_jax.layers.cost import FLOAT_BYTES, StepShape, ring_share
from hla_jax.layers.mixer import cost_of
from sharding.experts import capacity


def layer_traffic(
    layer: LayerConfig, width: int, joined: int, step: StepShape, itemsize: int, ragged: bool = False
) -> Counter[int]:
    """Counts bytes by how many consecutive devices a transfer spans.

    `itemsize` is an activation's size. With `ragged`, the experts' all-to-all sends no padding.
    """
    heads, tp, rank = step.degrees.attn_tp, step.degrees.tp, step.degrees.rank_devices
    sent: Counter[int] = Counter()
    sent[heads] += round(ring_share(heads) * step.rows * (2 * width * FLOAT_BYTES + joined * itemsize))
    sent[rank] += round(cost_of(layer.mixer).bytes_sent(step, itemsize))
    part = layer.feed_forward
    if not isinstance(part, MoeConfig) or part.shared:
        around = (tp // heads - 1) * (itemsize + FLOAT_BYTES) + 2 * ring_share(heads) * FLOAT_BYTES
        sent[tp] += round(step.rows * width * (around if step.split else 2 * ring_share(tp) * FLOAT_BYTES))
    if isinstance(part, MoeConfig):
        inner, stage = part.latent_width or width, step.degrees.parts("experts")
        if own := dispatched_tokens(step):
            each = own * (1 - (1 - 1 / stage) ** part.active) if ragged else capacity(own, part.active, stage)
            copies = heads if step.split else rank
            sent[stage] += round(2 * (stage - 1) * each * inner * itemsize)
            sent[copies] += (copies - 1) * own * inner * itemsize
        else:
            sent[stage] += round(2 * ring_share(stage) * step.tokens * inner * FLOAT_BYTES)
    return sent


def stream_bytes(config: ModelConfig, step: StepShape) -> int:
    """Counts a device's residual stream, with its running sums. A pipeline stage hands it on."""
    copies = 1
    if isinstance(config.residuals, HyperConnections):
        copies = config.residuals.streams
    elif isinstance(config.residuals, AttentionResiduals):
        copies += -(-len(config.layers) // config.residuals.block_layers)
    return copies * step.rows * config.width * FLOAT_BYTES


def dispatched_tokens(step: StepShape) -> int:
    """Counts the tokens that each device sends to the experts, or 0 if every device has all of them."""
    by_all_to_all = step.degrees.parts("experts") > 1 and (step.split or step.degrees.dp > 1)
    return -(-step.tokens // step.degrees.rank_devices) if by_all_to_all else 0
