"""Measures the load of routed experts, and balances it. The devices keep count, and are seldom asked."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from hla_jax.engine.options import EngineConfig
from hla_jax.engine.redundant_experts import RedundantExperts, spare_places
from hla_jax.layers.mesh_experts import ExpertCopies
from hla_jax.layers.model import Model
from hla_jax.layers.programs import Carry
from hla_jax.layers.stage import PER_DEVICE, StageContext
from sharding import transfers

_MOST_UNREAD = 2**30  # picks of an expert in one layer, so that no counter overflows


class ExpertLoad:
    """A stage's counters are lent to each step's carry, so counting takes no dispatch, sum or fetch."""

    def __init__(self, model: Model, options: EngineConfig) -> None:
        self._stages, self._interval = model.stage_contexts(split=False), options.rebalance_steps
        self._first_layer, self._spares = model.config.first_layer, spare_places(model, options)
        self._devices = model.mesh.parts("experts") if model.mesh else 1
        parts: list[Any] = [layer.feed_forward for layer in model.config.layers]
        self._picks = [part.active for part in parts]
        self._each = {at: -(-part.experts // self._devices) for at, part in enumerate(parts) if part.active}
        self._is_counted = bool(model.mesh and self._each)
        self._redundant = {
            at: RedundantExperts(self._stages[model.stages[at]], layer.feed_forward, self._spares)
            for at, layer in enumerate(model.layers)
            if self._spares and at in self._each and hasattr(layer.feed_forward, "stacks")
        }
        self._layer_stages = model.stages
        self._counters: dict[int, Array] = {}
        self._by_device = np.zeros((len(self._stages), self._devices), np.int64)
        self._steps = self._unread_tokens = 0
        for stage in self._stages:  # now, so that the memory is taken when the model is loaded
            self.copies(stage)

    def lend(self, stage: StageContext, carry: Carry) -> Carry:
        """Puts the stage's counters into the carry. An interrupted step loses what was not read of them."""
        if not self._is_counted:
            return carry
        counters = self._counters.pop(stage.index, None)
        return carry._replace(expert_load=self._zeros(stage) if counters is None else counters)

    def take_back(self, stage: StageContext, carry: Carry) -> Carry:
        if carry.expert_load is not None:
            self._counters[stage.index] = carry.expert_load
        return carry._replace(expert_load=None)

    def copies(self, stage: StageContext) -> list[ExpertCopies | None] | None:
        """Returns an entry for each layer of the model, which is None unless it has copies on this stage."""
        if not self._redundant:
            return None
        return [
            self._redundant[at].copies() if at in self._redundant and index == stage.index else None
            for at, index in enumerate(self._layer_stages)
        ]

    def after_step(self, tokens: int, is_idle: bool = False) -> None:
        """Counts a finished step, and now and then rebalances. `is_idle` says that no request is left."""
        if not self._is_counted:
            self._by_device[0, 0] += tokens * sum(self._picks)
            return
        self._steps, self._unread_tokens = self._steps + 1, self._unread_tokens + tokens
        is_due, is_full = (
            self._steps % self._interval == 0,
            self._unread_tokens * max(self._picks) > _MOST_UNREAD,
        )
        if is_due or is_full or (is_idle and jax.process_count() > 1):
            self._read()
        if is_due:
            for layer in self._redundant.values():
                layer.rebalance()

    def by_device(self) -> tuple[int, ...]:
        """Returns the pairs of a token and an expert that each device has computed.

        One process may ask by itself, so across processes this is what `after_step` last read.
        """
        if jax.process_count() == 1:
            self._read()
        return tuple(self._by_device.ravel().tolist())

    @property
    def copied(self) -> int:
        """How often an expert was copied to a spare place."""
        return sum(layer.copied for layer in self._redundant.values())

    def notice_new_structure(self) -> None:
        for layer in self._redundant.values():
            layer.notice_new_structure()

    def _read(self) -> None:
        self._unread_tokens = 0
        for index in sorted(self._counters):
            counts = self._stages[index].fetch(self._counters.pop(index)).astype(np.int64)
            by_layer = counts.reshape(self._devices, -1, counts.shape[1])[:, self._first_layer :]
            self._by_device[index] += by_layer.sum(axis=(1, 2))
            for at, layer in self._redundant.items():
                layer.count(by_layer[:, at, : self._each[at] + self._spares])

    def _zeros(self, stage: StageContext) -> Array:
        assert stage.devices
        layers, places = self._first_layer + len(self._picks), max(self._each.values()) + self._spares
        return transfers.put(np.zeros((self._devices * layers, places), np.int32), stage.devices, PER_DEVICE)
