"""Weights start as descriptions: a shape, a dtype and logical axes. A loader fills them in."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec

import pallas_kernels as pk
from pallas_kernels.matmul.formats import MXFP4_GROUP, fp8_scale_shape
from sharding import partition_spec

Axis = tuple[int, str | None]


class Packed(nnx.Variable):
    """Bytes of a quantised weight. Not a `Param`, so gradients pass it by."""


def weight(*axes: Axis) -> nnx.Param:
    """Each axis is its size and its logical name. Matrices are `[outputs, inputs]`."""
    shape, names = zip(*axes, strict=True)
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), logical_axes=names)


def weight_if(present: bool, *axes: Axis) -> nnx.Param | None:
    return weight(*axes) if present else None


class Mxfp4Weight(nnx.Module):
    def __init__(self, *axes: Axis) -> None:
        (*outer, inputs), names = zip(*axes, strict=True)
        self.packed, self.scale = (
            Packed(jax.ShapeDtypeStruct((*outer, inputs // values), jnp.uint8), logical_axes=names)
            for values in (2, MXFP4_GROUP)
        )


class Fp8Weight(nnx.Module):
    """Stands in for a described matrix that its checkpoint has in FP8."""

    def __init__(self, matrix: nnx.Variable, block: tuple[int, int]) -> None:
        self.block = block
        shape, names = matrix.get_value().shape, matrix.get_metadata()["logical_axes"]
        self.packed = Packed(jax.ShapeDtypeStruct(shape, jnp.uint8), logical_axes=names)
        self.scale = Packed(
            jax.ShapeDtypeStruct(fp8_scale_shape(shape, block), jnp.float32), logical_axes=names
        )


def stored(held: nnx.Param | Mxfp4Weight | Fp8Weight) -> Any:
    """A weight as the operators take it."""
    if isinstance(held, Mxfp4Weight):
        return pk.Mxfp4(held.packed.get_value(), held.scale.get_value())
    if isinstance(held, Fp8Weight):
        return pk.Fp8(held.packed.get_value(), held.scale.get_value(), held.block)
    return held.get_value()


def metadata(held: nnx.Variable | Mxfp4Weight | Fp8Weight) -> Mapping[str, Any]:
    """Its `logical_axes`. On a mesh also `unpadded_shape`, `placed_shape` and `kept_whole`."""
    return (held if isinstance(held, nnx.Variable) else held.packed).get_metadata()


def spec_of(variable: nnx.Variable) -> PartitionSpec:
    known = metadata(variable)
    return PartitionSpec() if known.get("kept_whole") else partition_spec(known["logical_axes"])


def named_weights(module: Any, prefix: str = "", whole: type = nnx.Variable) -> Iterator[tuple[str, Any]]:
    """Every weight with its dotted path, in the order of the module's pytree leaves.

    Modules of type `whole` come as one.
    """
    for path, variable in jax.tree.leaves_with_path(
        module, is_leaf=lambda x: isinstance(x, nnx.Variable | whole)
    ):
        yield prefix + jax.tree_util.keystr(path, simple=True, separator="."), variable
