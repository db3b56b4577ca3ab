"""How logical weight axes map to a device mesh. Knows no model."""

from sharding.rules import LOGICAL_AXES, partition_spec

__all__ = ["LOGICAL_AXES", "partition_spec"]
