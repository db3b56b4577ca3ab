"""The device mesh, its collectives, and sharded operators. It is independent of any model."""

from sharding.collectives import all_reduce, gathered_product, scattered_product
from sharding.errors import MeshError
from sharding.known_answers import all_reduce_problem
from sharding.recurrence import kda
from sharding.rules import LOGICAL_AXES, partition_spec

__all__ = [
    "LOGICAL_AXES",
    "MeshError",
    "all_reduce",
    "all_reduce_problem",
    "gathered_product",
    "kda",
    "partition_spec",
    "scattered_product",
]
