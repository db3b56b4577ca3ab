"""Lower bounds on time. A layer takes as long as the slowest of its arithmetic, reads and transfers."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from hla_jax.config import MoeConfig
from hla_jax.layers.cost import StepShape
from hla_jax.layers.mixer import cost_of
from hla_jax.planning.chips import Chip
from hla_jax.planning.inventory import Inventory
from hla_jax.planning.traffic import layer_traffic, stream_bytes
from hla_jax.planning.workload import Workload
from sharding.degrees import Degrees

_SAMPLED_CHUNKS = 32


class _Load(NamedTuple):
    """The work in a step, without its padding."""

    tokens: float  # of the busiest rank
    sequences: float
    ranks: float  # the work of all ranks, as a multiple of the busiest one's


@dataclasses.dataclass(frozen=True)
class Roofline:
    inventory: Inventory
    chip: Chip
    work: Workload

    def prefill(self, degrees: Degrees, prompts: int) -> float:
        """Returns the seconds to read some prompts of the whole context, with their chunks pipelined."""
        context, each = self.work.context, -(-prompts // degrees.dp)
        chunks = -(-each * context // self.work.step_tokens)
        samples = min(-(-chunks // each), _SAMPLED_CHUNKS)
        middles = (np.arange(samples) + 0.5) * context / samples
        load = _Load(each * context / chunks, max(1, each / chunks), prompts / each)
        shape = self.work.prefill(degrees, self.inventory.page_axis(degrees), each)
        whole, slowest_stage = self._seconds(shape, load, middles)
        return whole + (chunks - 1) * slowest_stage

    def per_token(self, degrees: Degrees) -> float:
        """Returns the seconds between a sequence's tokens, while the whole batch decodes at full context."""
        slots = self.work.slots(degrees)
        sequences = -(-slots // degrees.pp)
        steps = -(-sequences // self.work.step_tokens)
        load = _Load(sequences / steps, sequences / steps, self.work.batch / slots)
        shape = self.work.decode(degrees, self.inventory.page_axis(degrees))
        whole, slowest_stage = self._seconds(shape, load, np.array([float(self.work.context)]))
        return steps * max(whole, min(slots, degrees.pp) * slowest_stage)

    def _seconds(self, shape: StepShape, load: _Load, visible: np.ndarray) -> tuple[float, float]:
        """Returns a step's time through all layers, and through the slowest stage, averaged over contexts."""
        inventory, degrees = self.inventory, shape.degrees
        layers = {n: float(self._layer(n, shape, load, visible).mean()) for n in inventory.layer_counts}
        matrix = inventory.share("output_matrix", degrees)
        head = float(self._slowest(load.sequences * matrix.values, matrix.bytes, 0))
        stages = [
            head * ("output_port" in outer) + sum(count * layers[index] for index, count in own)
            for outer, own in inventory.stage_contents(degrees.pp)
        ]
        stream = stream_bytes(inventory.config, shape) * load.tokens / shape.tokens * (degrees.pp > 1)
        handing_on = stream / self._rate(degrees.devices) * self.chip.devices
        whole = head + sum(count * layers[index] for index, count in inventory.layer_counts.items())
        return whole, max(handing_on, *stages)

    def _layer(self, index: int, shape: StepShape, load: _Load, visible: np.ndarray) -> np.ndarray:
        (tokens, sequences, ranks), layer = load, self.inventory.config.layers[index]
        degrees, share, mixer = shape.degrees, self.inventory.share(index, shape.degrees), layer.mixer
        itemsize, devices = np.dtype(self.inventory.pool).itemsize, degrees.parts("experts")
        rows = tokens / shape.token_shards if shape.split else tokens
        shared_mlp = share.hidden_values * (degrees.tp // degrees.attn_tp - 1) * shape.split
        products, read = rows * (share.values + shared_mlp), float(share.bytes - share.expert_bytes)
        if isinstance(moe := layer.feed_forward, MoeConfig):
            values = 3 * moe.expert.width * (moe.latent_width or self.inventory.config.width)
            used = moe.experts * (1 - (1 - moe.active / moe.experts) ** (ranks * tokens))
            products += ranks * tokens * moe.active * values / devices
            read += max(1, used / devices) * share.expert_bytes / math.ceil(moe.experts / devices)

        cost, attended = cost_of(mixer), visible
        if mixer.reuses_selection:
            attended = np.minimum(visible, self.inventory.config.selection_of(index).top_k)
        cached = 1 if self.inventory.engine.cache_bits else itemsize
        per_token, per_sequence = cost.on_device(shape, cost.per_token(attended), cached)
        products, read = products + tokens * per_token + 0 * visible, read + sequences * per_sequence

        ragged = self.inventory.has_ragged_all_to_all
        sent = layer_traffic(layer, self.inventory.config.width, share.joined, shape, itemsize, ragged)
        sending = sum(size / self._rate(span) for span, size in sent.items())
        return self._slowest(products, read, sending * tokens / shape.tokens)

    def _rate(self, span: int) -> float:
        """Returns the rate at which a chip sends among this many consecutive devices."""
        return self.chip.rate_among(-(-span // self.chip.devices))

    def _slowest(self, products: float | np.ndarray, read: float | np.ndarray, sending: float) -> np.ndarray:
        slowest = np.maximum(2 * products / self.chip.flops, read / self.chip.bandwidth)
        return np.maximum(slowest, sending) * self.chip.devices  # a chip's devices share its rates
