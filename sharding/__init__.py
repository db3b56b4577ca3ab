"""How logical weight axes map to a device mesh. Knows no model."""

from sharding.collectives import all_reduce_problem
from sharding.rules import LOGICAL_AXES, partition_spec

__all__ = ["LOGICAL_AXES", "all_reduce_problem", "partition_spec"]
