"""Where a part of the model runs: on one device, or on a pipeline stage of a mesh."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

import pallas_kernels as pk
from hla_jax.errors import ConfigError
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.cache_spec import CacheSpec
from hla_jax.layers.mesh_batch import MeshBatch
from hla_jax.layers.mesh_experts import MeshExperts
from hla_jax.layers.program_cache import ProgramCache
from hla_jax.layers.weights import metadata, named_weights, spec_of
from sharding import LOGICAL_AXES, transfers
from sharding.mesh import DeviceMesh
from sharding.ragged import has_ragged_all_to_all
from sharding.rules import STAGE_AXES
from sharding.sequence_shard import SequenceShard

PER_DEVICE = PartitionSpec(STAGE_AXES)
"""Concatenates the devices' local arrays, so that no layer has to say how its activations are split."""
BY_RANK = PartitionSpec(LOGICAL_AXES["batch"])
"""Concatenates the arrays of the data-parallel ranks. All of a rank's devices have the same."""
REPLICATED = PartitionSpec()


@dataclasses.dataclass(frozen=True)
class StageContext:
    programs: ProgramCache = dataclasses.field(compare=False, repr=False)
    """A weak proxy of the model's."""
    backend: str
    dtype: str
    mesh: DeviceMesh | None = None
    index: int = 0
    split: bool = False
    """Whether each rank's devices share out its tokens."""
    page_axis: str = "tokens"
    """The logical axis that splits the rows of the cache's pages."""

    @property
    def devices(self) -> Mesh | None:
        return self.mesh.stages[self.index] if self.mesh else None

    @property
    def ranks(self) -> int:
        """The number of data-parallel ranks."""
        return self.mesh.degrees.dp if self.mesh else 1

    def cache_spec(self, spec: CacheSpec) -> CacheSpec:
        """Returns `spec` for the devices of this stage."""
        return dataclasses.replace(spec, stage=self.devices, page_axis=self.page_axis)

    def batch(self, sequences: pk.Sequences, rows: int) -> ForwardBatch:
        """Makes the batch of one device with `rows` tokens, inside `shard_map`."""
        if not self.mesh:
            return ForwardBatch(sequences, self.backend, self.dtype)
        shard = SequenceShard(sequences, rows, LOGICAL_AXES["tokens"] if self.split else ())
        axes, experts = LOGICAL_AXES[self.page_axis], self.experts()
        return MeshBatch(shard.sequences, self.backend, self.dtype, shard, axes, experts=experts)

    def experts(self, *copies: Any) -> MeshExperts:
        """Makes what sends tokens to their routed experts. It takes the other fields of `MeshExperts`."""
        return MeshExperts(self.devices is not None and has_ragged_all_to_all(self.devices), *copies)

    def own_rows(self, rows: int) -> int:
        return rows // self.mesh.parts("tokens") if self.mesh and self.split else rows

    def step_rows(self, value: Array) -> int:
        """Counts the rows of all ranks from a `PER_DEVICE` array that has one for each token."""
        return len(value) // self._copies

    def shard_map(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Makes `function` run on every device of the stage."""
        if not self.mesh:
            return function
        # Kernels do not say over which devices their results vary.
        return jax.shard_map(
            function, mesh=self.devices, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def weight_specs(self, module: Any) -> Any:
        """Returns how each leaf of `module` is split, and checks that its shape is still the same."""
        if not self.mesh:
            return REPLICATED
        for path, weight in named_weights(module):
            if (shape := weight.get_value().shape) != (placed := metadata(weight)["placed_shape"]):
                raise ConfigError(
                    f"the weight {path or 'embedding or head'} has shape {list(shape)}, but on this mesh it "
                    f"must have {list(placed)}; pad it with zeros, "
                    "or save the model and load that onto the mesh"
                )
        return [spec_of(weight) for _, weight in named_weights(module)]

    def put(self, arrays: Any) -> Any:
        """Copies arrays from the host, whole to each device."""
        if (devices := self.devices) is None:
            return jax.device_put(arrays)
        return jax.tree.map(lambda array: transfers.put(np.asarray(array), devices), arrays)

    def put_by_rank(self, arrays: Any) -> Any:
        """Copies arrays from the host, laid out as `BY_RANK`."""
        if (devices := self.devices) is None:
            return jax.device_put(arrays)
        return jax.tree.map(lambda array: transfers.put(np.asarray(array), devices, BY_RANK), arrays)

    def replicated_args(self, arrays: Any) -> Any:
        """Prepares host arrays for a jitted call. One device takes them as they are, which is quicker."""
        return self.put(arrays) if self.mesh else arrays

    def args_by_rank(self, arrays: Any) -> Any:
        """Does what `replicated_args` does, for arrays that are laid out as `BY_RANK`."""
        return self.put_by_rank(arrays) if self.mesh else arrays

    def receive(self, arrays: Any, source: "StageContext", spec: PartitionSpec = PER_DEVICE) -> Any:
        """Moves arrays here from another stage."""
        if source.devices is None or self.devices is None or source.index == self.index:
            return arrays
        return transfers.send_to_stage(arrays, spec, source.devices, self.devices)

    def local(self, array: Array) -> Array:
        """Returns the whole array on one device of every process."""
        return transfers.gather_to_hosts(self.mesh, array) if self.mesh else array

    def fetch(self, array: Array) -> np.ndarray:
        """Copies the whole array to the host of every process."""
        return transfers.fetch(self.mesh, array) if self.mesh else np.asarray(array)

    def put_rows(self, value: np.ndarray) -> Array:
        """Copies an array with a row for each token from the host, laid out as `PER_DEVICE`."""
        if not self.mesh or not self.devices:
            return jax.device_put(value)
        parts = np.split(value, self.devices.size // self._copies)
        whole = np.concatenate([part for part in parts for _ in range(self._copies)])
        return transfers.put(whole, self.devices, PER_DEVICE)

    def fetch_rows(self, value: Array) -> np.ndarray:
        """Reverses `put_rows`. The value must not be split by heads."""
        if not self.mesh:
            return np.asarray(value)
        shape = self.mesh.parts("experts") // self._copies, self._copies, -1, *value.shape[1:]
        return np.concatenate(self.fetch(value).reshape(shape)[:, 0])

    @property
    def _copies(self) -> int:
        """The number of consecutive devices that have the same tokens."""
        if not self.mesh:
            return 1
        return self.mesh.parts("heads") if self.split else self.mesh.degrees.rank_devices
