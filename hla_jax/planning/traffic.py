"""The bytes that a device sends in one layer of a step, with ring collectives."""

from collections import Counter

from hla_jax.config import LayerConfig, MoeConfig
from hla_jax.layers.cost import FLOAT_BYTES, StepShape, ring_share
from hla_jax.layers.mixer import cost_of
from sharding.experts import capacity


def layer_traffic(
    layer: LayerConfig, width: int, joined: int, step: StepShape, itemsize: int
) -> Counter[int]:
    """Counts bytes by how many consecutive devices a transfer spans. `itemsize` is an activation's size."""
    heads, tp, stage = step.degrees.attn_tp, step.degrees.tp, step.degrees.parts("experts")
    sent: Counter[int] = Counter()
    sent[heads] += round(ring_share(heads) * step.rows * (2 * width * FLOAT_BYTES + joined * itemsize))
    sent[stage] += round(cost_of(layer.mixer).bytes_sent(step, itemsize)) if step.page_shards > 1 else 0
    part = layer.feed_forward
    if not isinstance(part, MoeConfig) or part.shared:
        around = (tp // heads - 1) * (itemsize + FLOAT_BYTES) + 2 * ring_share(heads) * FLOAT_BYTES
        sent[tp] += round(step.rows * width * (around if step.split else 2 * ring_share(tp) * FLOAT_BYTES))
    if isinstance(part, MoeConfig):
        inner = part.latent_width or width
        if step.split:
            exchanged = 2 * (stage - 1) * capacity(step.tokens // stage, part.active, stage)
            sent[stage] += round((exchanged + ring_share(heads) * step.rows) * inner * itemsize)
        else:
            sent[stage] += round(2 * ring_share(stage) * step.tokens * inner * FLOAT_BYTES)
    return sent
