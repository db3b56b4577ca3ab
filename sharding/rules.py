"""Sharding rules: the table from logical axes, which layers name, to mesh axes."""

import math
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType

from jax.sharding import PartitionSpec

Axes = tuple[str, ...]

# The axes of one data-parallel rank. A mesh's `tp` is `rest_tp` times `attn_tp`.
RANK_AXES = ("sp", "ep", "rest_tp", "attn_tp")
# The axes of one pipeline stage.
STAGE_AXES = ("dp", *RANK_AXES)

# Entries that a ring may use keep the order above, which is the order in which `ppermute` counts devices.
LOGICAL_AXES: Mapping[str, Axes] = MappingProxyType(
    {
        "embed": (),
        "rank": (),
        # Sequences, with their slots and pages.
        "batch": ("dp",),
        # A rank's tokens take every axis that heads do not. So do the rows of a page that has heads.
        "tokens": ("sp", "ep", "rest_tp"),
        "heads": ("attn_tp",),
        # The rows of a page that all heads share: latents and index keys.
        "page_rows": RANK_AXES,
        # The heads of recurrent state: those of `attn_tp`, split again over the devices that split tokens.
        "state_heads": ("attn_tp", "sp", "ep", "rest_tp"),
        # Outputs that are computed in shards, and then all-gathered.
        "joined": ("attn_tp",),
        "mlp": ("rest_tp", "attn_tp"),
        "vocab": ("rest_tp", "attn_tp"),
        # Over every axis, or each further axis would hold another copy of most of the weights.
        "experts": STAGE_AXES,
    }
)


def partition_spec(axes: Sequence[str | None], mesh_axes: Collection[str] = RANK_AXES) -> PartitionSpec:
    """Maps an array's logical axes to a `PartitionSpec`. A mesh axis goes to the first that claims it."""
    free, parts = set(mesh_axes), []
    for axis in axes:
        if axis is not None and axis not in LOGICAL_AXES:
            raise ValueError(f"unknown logical axis {axis!r}; choose from {', '.join(LOGICAL_AXES)}")
        taken = tuple(name for name in LOGICAL_AXES[axis] if name in free) if axis else ()
        free -= set(taken)
        parts.append(taken or None)
    return PartitionSpec(*parts)


def part_counts(axes: Sequence[str | None], stage: Mapping[str, int]) -> tuple[int, ...]:
    """The number of shards of each logical axis, given the sizes of a stage's mesh axes."""
    names = ((part,) if isinstance(part, str) else part or () for part in partition_spec(axes, STAGE_AXES))
    return tuple(math.prod(stage[name] for name in each) for each in names)
