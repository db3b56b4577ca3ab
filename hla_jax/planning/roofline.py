"""Lower bounds on time. A layer takes as long as the slowest of its arithmetic, reads and transfers."""

import dataclasses
import math

import numpy as np

from hla_jax.config import MoeConfig
from hla_jax.layers.cost import StepShape
from hla_jax.layers.mixer import cost_of
from hla_jax.planning.chips import Chip
from hla_jax.planning.inventory import Inventory
from hla_jax.planning.traffic import layer_traffic
from hla_jax.planning.workload import Workload
from sharding.degrees import Degrees

_SAMPLED_CHUNKS = 32


@dataclasses.dataclass(frozen=True)
class Roofline:
    inventory: Inventory
    chip: Chip
    work: Workload

    def first_token(self, degrees: Degrees) -> float:
        """Returns the seconds to prefill one prompt of the whole context, with its chunks pipelined."""
        context, chunks = self.work.context, -(-self.work.context // self.work.step_tokens)
        shape, samples = self.work.prompt(degrees), min(chunks, _SAMPLED_CHUNKS)
        middles = (np.arange(samples) + 0.5) * context / samples
        mean = self._seconds(shape, context / chunks, 1, middles).mean()
        return float(mean * (chunks + degrees.pp - 1) / degrees.pp)

    def per_token(self, degrees: Degrees) -> float:
        """Returns the seconds between a sequence's tokens, while the whole batch decodes at full context."""
        sequences = -(-self.work.batch // degrees.pp)
        steps = -(-sequences // self.work.step_tokens)
        shape, visible = self.work.decode(degrees), np.array([float(self.work.context)])
        return steps * float(self._seconds(shape, sequences / steps, sequences / steps, visible)[0])

    def _seconds(self, shape: StepShape, tokens: float, sequences: float, visible: np.ndarray) -> np.ndarray:
        """Returns the time of a step through all layers, at each context length in `visible`."""
        layers = self.inventory.kinds(range(len(self.inventory.config.layers)))
        head = self.inventory.share("output_matrix", shape.degrees)
        total = self._slowest(sequences * head.values, head.bytes, 0)
        for index, count in layers.items():
            total = total + count * self._layer(index, shape, tokens, sequences, visible)
        return total

    def _layer(
        self, index: int, shape: StepShape, tokens: float, sequences: float, visible: np.ndarray
    ) -> np.ndarray:
        layer = self.inventory.config.layers[index]
        degrees, share, mixer = shape.degrees, self.inventory.share(index, shape.degrees), layer.mixer
        itemsize, devices = np.dtype(self.inventory.pool).itemsize, degrees.parts("experts")
        rows = tokens / shape.page_shards if shape.split else tokens
        shared_mlp = share.hidden_values * (degrees.tp // degrees.attn_tp - 1) * shape.split
        products, read = rows * (share.values + shared_mlp), float(share.bytes - share.expert_bytes)
        if isinstance(moe := layer.feed_forward, MoeConfig):
            values = 3 * moe.expert.width * (moe.latent_width or self.inventory.config.width)
            used = moe.experts * (1 - (1 - moe.active / moe.experts) ** tokens)
            products += tokens * moe.active * values / devices
            read += max(1, used / devices) * share.expert_bytes / math.ceil(moe.experts / devices)

        cost, attended = cost_of(mixer), visible
        if mixer.reuses_selection:
            attended = np.minimum(visible, self.inventory.config.selection_of(index).top_k)
        per_token, per_sequence = cost.on_device(shape, cost.per_token(attended), itemsize)
        products, read = products + tokens * per_token + 0 * visible, read + sequences * per_sequence

        sent = layer_traffic(layer, self.inventory.config.width, share.joined, shape, itemsize)
        fabric = self.chip.linked_chips * self.chip.devices
        link, network = self.chip.link, self.chip.network
        sending = sum(size / (link if span <= fabric else network) for span, size in sent.items())
        return self._slowest(products, read, sending * tokens / shape.tokens)

    def _slowest(self, products: float | np.ndarray, read: float | np.ndarray, sending: float) -> np.ndarray:
        slowest = np.maximum(2 * products / self.chip.flops, read / self.chip.bandwidth)
        return np.maximum(slowest, sending) * self.chip.devices  # a chip's devices share its rates
