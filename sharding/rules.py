"""The one table from the axes that layers name to the axes of a mesh."""

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType

from jax.sharding import PartitionSpec

LOGICAL_AXES: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        "embed": (),
        "rank": (),
        "heads": ("tp",),
        "mlp": ("tp",),
        "vocab": ("tp",),
        # Over every axis, or each further axis would hold another copy of most of the weights.
        "experts": ("ep", "sp", "tp"),
    }
)


def partition_spec(axes: Sequence[str | None], mesh_axes: Collection[str]) -> PartitionSpec:
    """How an array with these logical axes is split. A mesh axis goes to the first that wants it."""
    free, parts = set(mesh_axes), []
    for axis in axes:
        if axis is not None and axis not in LOGICAL_AXES:
            raise ValueError(f"unknown logical axis {axis!r}; choose from {', '.join(LOGICAL_AXES)}")
        taken = tuple(name for name in LOGICAL_AXES[axis] if name in free) if axis else ()
        free -= set(taken)
        parts.append(taken or None)
    return PartitionSpec(*parts)
