"""Builds the device mesh, and the mesh of each pipeline stage."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from sharding.degrees import AXES, Degrees
from sharding.errors import MeshError
from sharding.rules import STAGE_AXES


@dataclasses.dataclass(frozen=True)
class DeviceMesh:
    degrees: Degrees
    whole: Mesh  # its axes are `pp`, then `STAGE_AXES`
    shared_processes: frozenset[int] = dataclasses.field(default=frozenset(), compare=False)
    """The processes that have a device of the other mesh, if this is one of a pair."""

    @classmethod
    def of(cls, degrees: Degrees, devices: Sequence[Any] | np.ndarray) -> Self:
        shape = degrees.pp, *degrees.stage.values()
        return cls(degrees, plain_mesh(np.reshape(devices, shape), ("pp", *STAGE_AXES)))

    def __str__(self) -> str:
        return str(self.degrees)

    @functools.cached_property
    def stages(self) -> tuple[Mesh, ...]:
        return tuple(plain_mesh(devices, STAGE_AXES) for devices in self.whole.devices)

    @functools.cached_property
    def ranks(self) -> tuple[tuple[Mesh, ...], ...]:
        """For each stage, the mesh of each data-parallel rank. It has a stage's axes, with a `dp` of 1."""
        return tuple(tuple(plain_mesh(rank[None], STAGE_AXES) for rank in s.devices) for s in self.stages)

    def parts(self, axis: str) -> int:
        return self.degrees.parts(axis)


def plain_mesh(devices: np.ndarray, names: tuple[str, ...]) -> Mesh:
    return Mesh(devices, names, axis_types=(AxisType.Auto,) * len(names))


def make_mesh(wanted: str | Mesh, problem_of: Callable[[Degrees], str] = lambda degrees: "") -> DeviceMesh:
    """Builds a mesh from text such as "sp=2,tp=4", or a `Mesh`. `problem_of` may give a reason to refuse."""
    if isinstance(wanted, Mesh):
        degrees, devices = from_jax_mesh(wanted)
        if len({device.process_index for device in devices.flat}) < jax.process_count():
            raise MeshError("it must have a device in every process")
    else:
        degrees, devices = Degrees.parse(wanted), None

    def problem(degrees: Degrees) -> str:
        miscount = count_problem(degrees.devices) if devices is None else ""
        return degrees.problem or miscount or problem_of(degrees)

    if reason := problem(degrees):
        most = jax.device_count() if devices is None else devices.size
        nearest = ", ".join(f'"{each}"' for each in degrees.nearest(lambda each: not problem(each), most))
        raise MeshError(f"{reason}. The nearest meshes that fit: {nearest or 'none'}")
    return DeviceMesh.of(degrees, _arranged(degrees) if devices is None else devices)


def count_problem(count: int) -> str:
    """Says why JAX cannot give a mesh so many devices, or gives an empty string if it can."""
    available, platform = jax.device_count(), jax.default_backend()
    if count > available:
        advice = f"; JAX_NUM_CPU_DEVICES={count} gives virtual ones" if platform == "cpu" else ""
        return f"it needs {count:,} devices, and JAX has {available} on {platform}{advice}"
    if count < available and jax.process_count() > 1:
        return f"it has {count} devices, and across processes a mesh must have all {available}"
    return ""


def _arranged(degrees: Degrees) -> np.ndarray:
    """Orders the devices so that neighbours along `tp`, which communicate most, are physically close."""
    shape = [getattr(degrees, name) for name in AXES]
    if jax.default_backend() == "tpu" and degrees.devices == jax.device_count():
        return mesh_utils.create_device_mesh(shape, allow_split_physical_axes=True)
    return np.reshape(np.array(jax.devices()[: degrees.devices]), shape)


def from_jax_mesh(mesh: Mesh) -> tuple[Degrees, np.ndarray]:
    """Returns a mesh's sizes, and its devices in the order of our axes."""
    if unknown := [name for name, size in mesh.shape.items() if name not in AXES and size > 1]:
        raise MeshError(f"there is no axis {unknown[0]!r}; choose from {', '.join(AXES)}")
    if len(set(mesh.devices.flat)) < mesh.devices.size:
        raise MeshError("it holds a device twice")
    sizes = {name: mesh.shape[name] for name in AXES if name in mesh.shape}
    devices = np.moveaxis(mesh.devices, [mesh.axis_names.index(name) for name in sizes], range(len(sizes)))
    return Degrees(**sizes, attn_tp=sizes.get("tp", 1)), devices
