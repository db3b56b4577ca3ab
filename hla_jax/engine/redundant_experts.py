"""Keeps copies of hot experts in spare stacks beside the model, whose own weights never move."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Int

from hla_jax.engine.options import EngineConfig
from hla_jax.errors import ConfigError
from hla_jax.layers.executor import Flattener
from hla_jax.layers.mesh_experts import ExpertCopies
from hla_jax.layers.model import Model
from hla_jax.layers.stage import PER_DEVICE, REPLICATED, StageContext
from sharding import LOGICAL_AXES
from sharding.expert_copies import CopyTable, copy_experts

_EXPERTS = LOGICAL_AXES["experts"]


def spare_places(model: Model, options: EngineConfig) -> int:
    """Returns the spare places of a device in each layer. A stage of one device has nothing to balance."""
    if not options.redundant_experts:
        return 0
    if not any(layer.feed_forward.active for layer in model.config.layers):
        raise ConfigError("redundant_experts needs routed experts, and these layers have none")
    if not model.mesh:
        raise ConfigError("redundant_experts has no effect without a mesh")
    return options.redundant_experts if model.mesh.parts("experts") > 1 else 0


def describe_spares(model: Model, options: EngineConfig, weights: Any) -> list[jax.ShapeDtypeStruct]:
    """Returns the shapes of all spare stacks, from those of the model's `weights` on its mesh."""
    if not (spares := spare_places(model, options)):
        return []
    stacks = (each for each in jax.tree.leaves(weights) if each.sharding.spec[:1] == (_EXPERTS,))
    return [_spare_stack(stack, stack.sharding.mesh, spares) for stack in stacks]


class RedundantExperts:
    """The spare places of one MoE layer. All processes must make the same calls."""

    def __init__(self, stage: StageContext, moe: Any, spares: int) -> None:
        assert stage.devices
        self._stage, self._moe = stage, moe
        self.table, self.copied = CopyTable.empty(stage.devices.size, spares), 0
        self._recent_load: Any = 0
        self.notice_new_structure()

    def notice_new_structure(self) -> None:
        self._flatteners = list(map(Flattener.of, self._moe.stacks))
        self._copies: ExpertCopies | None = None
        self._sources: list[weakref.ref[Array]] = []

    def copies(self) -> ExpertCopies:
        """Returns the copies, which are made anew if the model's weights have been replaced."""
        stacks = self._stacks()
        leaves = [leaf for stack in stacks for leaf in stack]
        if not self._copies or any(
            seen() is not now for seen, now in zip(self._sources, leaves, strict=True)
        ):
            self._copies, self._sources = None, list(map(weakref.ref, leaves))
            self._copies = self._filled(jax.tree.map(self._empty, stacks), self.table.experts)
        return self._copies

    def count(self, by_place: Int[np.ndarray, "devices places"]) -> None:
        """Adds load that was measured with the present table."""
        self._recent_load += self.table.by_expert(by_place)

    def rebalance(self) -> None:
        """Places the copies for the load so far, of which half then counts towards the next placement."""
        if not np.any(self._recent_load):
            return
        before, table = self.table, self.table.rebalanced(self._recent_load)
        self._recent_load //= 2
        if table is not before:
            spares = self.copies().stacks
            self._copies, self.table = None, table  # after Ctrl-C, `copies` then starts again
            self._copies = self._filled(spares, np.where(table.experts == before.experts, -1, table.experts))

    def _stacks(self) -> list[list[Array]]:
        return list(map(Flattener.leaves, self._flatteners, self._moe.stacks))

    def _empty(self, stack: Array) -> Array:
        shape = _spare_stack(stack, self._stage.devices, self.table.experts.shape[1])
        return self._stage.programs.get(_zeros, shape)()

    def _filled(self, spares: Any, experts: Int[np.ndarray, "devices spares"]) -> ExpertCopies:
        """Copies these experts to their places, consuming `spares`. -1 leaves a place as it is."""
        experts_there, table = self._stage.put((experts, self.table))
        spares = self._stage.programs.get(_copier, self._stage)(self._stacks(), spares, experts_there)
        self.copied += int((experts >= 0).sum())
        return ExpertCopies(spares, table)


def _spare_stack(stack: Any, devices: Any, spares: int) -> jax.ShapeDtypeStruct:
    shape, dtype = (devices.size * spares, *stack.shape[1:]), jax.dtypes.canonicalize_dtype(stack.dtype)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(devices, PER_DEVICE))


def _zeros(shape: jax.ShapeDtypeStruct) -> Callable[[], Array]:
    return jax.jit(lambda: jnp.zeros(shape.shape, shape.dtype), out_shardings=shape.sharding)


def _copier(stage: StageContext) -> Callable[..., Any]:
    assert stage.devices
    copy = functools.partial(copy_experts, axes=_EXPERTS)
    on_stage = stage.shard_map(copy, (PER_DEVICE, PER_DEVICE, REPLICATED), PER_DEVICE)
    return jax.jit(on_stage, donate_argnums=1, out_shardings=NamedSharding(stage.devices, PER_DEVICE))
