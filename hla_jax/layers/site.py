"""Where a part of a step is computed: on one device, or on a stage of a mesh."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

import pallas_kernels as pk
from hla_jax.errors import ConfigError
from hla_jax.layers.cache_size import CacheSize
from hla_jax.layers.mesh_step import MeshStep
from hla_jax.layers.step import Flow, Step
from hla_jax.layers.weights import metadata, named_weights, spec_of
from sharding import LOGICAL_AXES, transfers
from sharding.mesh import DeviceMesh
from sharding.rules import STAGE_AXES
from sharding.sequence_shard import SequenceShard

# Of the flow: each device's own values, end to end. So no layer has to say how it splits them.
_OWN = PartitionSpec(STAGE_AXES)
_SHARED = PartitionSpec()

# From weights, caches, the flow, and what every device is told; to caches, flow, and what all know.
Part = Callable[[Any, Any, Flow, Any], tuple[Any, Flow, Any]]


@dataclasses.dataclass(frozen=True)
class Site:
    backend: str
    dtype: str
    mesh: DeviceMesh | None = None
    stage: int = 0
    split: bool = False
    """Whether the devices share out the step's tokens."""

    @property
    def devices(self) -> Mesh | None:
        return self.mesh.stages[self.stage] if self.mesh else None

    def step(self, sequences: pk.Sequences, rows: int) -> Step:
        """Inside `compute`, for so many rows on each device."""
        if not self.mesh:
            return Step(sequences, self.backend, self.dtype)
        shard = SequenceShard(sequences, rows, LOGICAL_AXES["tokens"] if self.split else ())
        return MeshStep(shard.sequences, self.backend, self.dtype, shard)

    def own_rows(self, rows: int) -> int:
        return rows // self.mesh.parts("tokens") if self.mesh and self.split else rows

    def compute(
        self, part: Part, weights: Any, flow: Flow, told: Any, caches: Sequence[Any] = ()
    ) -> tuple[Any, Flow, Any]:
        """Calls `part` on every device. With `caches`, the weights are a layer for each."""
        if not self.mesh:
            return part(weights, list(caches), flow, told)
        _require_placed_shapes(weights)
        leaves, structure = jax.tree.flatten(weights)
        size = CacheSize(1, 1, 1, self.dtype, self.devices)
        shapes = [layer.mixer.describe_cache(size) for layer in (weights if caches else ())]
        cache_specs = jax.tree.map(lambda shape: shape.sharding.spec, shapes)
        return jax.shard_map(
            lambda leaves, *rest: part(jax.tree.unflatten(structure, leaves), *rest),
            mesh=self.devices,
            in_specs=([spec_of(weight) for _, weight in named_weights(weights)], cache_specs, _OWN, _SHARED),
            out_specs=(cache_specs, _OWN, _SHARED),
            check_vma=False,  # kernels do not say over which devices their results vary
        )(leaves, list(caches), flow, told)

    def put(self, arrays: Any) -> Any:
        """From the host, whole on each device."""
        if (devices := self.devices) is None:
            return jax.device_put(arrays)
        return jax.tree.map(lambda array: transfers.put(np.asarray(array), devices), arrays)

    def take_over(self, arrays: Any, source: "Site", spec: PartitionSpec = _OWN) -> Any:
        """From another stage. By default, its flow."""
        if source.devices is None or self.devices is None or source.stage == self.stage:
            return arrays
        return transfers.hand_over(arrays, spec, source.devices, self.devices)

    def local(self, array: Array) -> Array:
        """Whole, on one device of every process."""
        return transfers.everywhere(self.mesh, array) if self.mesh else array

    def fetch(self, array: Array) -> np.ndarray:
        return transfers.fetch(self.mesh, array) if self.mesh else np.asarray(array)

    def put_rows(self, value: np.ndarray) -> Array:
        """The reverse of `fetch_rows`."""
        if not self.mesh or not self.devices:
            return jax.device_put(value)
        holders, heads = self.mesh.parts("tokens"), self.mesh.parts("heads")
        parts = np.split(value, holders) if self.split else [value] * holders
        whole = np.concatenate([part for part in parts for _ in range(heads)])
        return jax.make_array_from_callback(whole.shape, NamedSharding(self.devices, _OWN), whole.__getitem__)

    def fetch_rows(self, value: Array) -> np.ndarray:
        """A value of the flow that has a row for each token, and that is not split by heads."""
        if not self.mesh:
            return np.asarray(value)
        shape = self.mesh.parts("tokens"), self.mesh.parts("heads"), -1, *value.shape[1:]
        return np.concatenate(self.fetch(value).reshape(shape)[: None if self.split else 1, 0])


def _require_placed_shapes(weights: Any) -> None:
    for path, weight in named_weights(weights):
        if (shape := weight.get_value().shape) != (placed := metadata(weight)["placed_shape"]):
            name = path.lstrip("0123456789.") or "embedding or head"
            raise ConfigError(
                f"the weight {name} has shape {list(shape)}, but on this mesh it must have {list(placed)}; "
                "pad it with zeros, or save the model and load that onto the mesh"
            )
