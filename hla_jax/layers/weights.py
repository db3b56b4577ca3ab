"""Weights, and the formats in which they are held. Each starts as a shape, which a loader then fills."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec
from jaxtyping import Array

from hla_jax.errors import ConfigError
from sharding.rules import STAGE_AXES, partition_spec

Axis = tuple[int, str | None]


def weight(*axes: Axis) -> nnx.Param:
    """Declares a weight. Each axis is its size and its logical name. Matrices are `[outputs, inputs]`."""
    shape, names = zip(*axes, strict=True)
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), logical_axes=names)


def weight_if(present: bool, *axes: Axis) -> nnx.Param | None:
    return weight(*axes) if present else None


class Packed(nnx.Variable):
    """An array of a quantised weight. It is not a `Param`, so gradients pass it by."""


class ArrayFormat(NamedTuple):
    """One of the arrays in which a format holds a weight."""

    attribute: str
    block: tuple[int | None, ...]
    """How many of the weight's values one element stands for, along the last axes. None is all of them."""

    def shape_for(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(-(-size // side) if side else 1 for size, side in self._with_sides(shape))

    def axes_for(self, names: tuple[str | None, ...]) -> tuple[str | None, ...]:
        """Returns the array's logical axes. Every device needs an element that stands for a whole axis."""
        return tuple(name if side else None for name, side in self._with_sides(names))

    def _with_sides(self, axes: tuple[Any, ...]) -> Iterator[tuple[Any, int | None]]:
        return zip(axes, (1,) * (len(axes) - len(self.block)) + self.block, strict=True)


class WeightFormat:
    """Says which arrays hold a weight, how a mesh may split it, and how it is multiplied."""

    arrays: tuple[ArrayFormat, ...]
    """The first has the values, and the metadata of the whole."""
    split_block: tuple[int, int] = (1, 1)
    """A device's part of the matrix must consist of whole blocks of this size."""
    splits_columns: bool = True
    """Whether a mesh may give a device only some of the columns."""
    fusable: bool = True
    """Whether a fused operator may take `operand()`. An adapter such as LoRA says no, to get `multiply`."""

    def operand(self) -> Any:
        """Returns the weight as the operators take it."""
        raise NotImplementedError

    def multiply(self, x: Array, matmul: Callable[[Array, Any], Array]) -> Array:
        return matmul(x, self.operand())

    @property
    def variables(self) -> list[nnx.Variable]:
        return [getattr(self, array.attribute) for array in self.arrays]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.operand().shape


class Dense(WeightFormat):
    """Views an ordinary `nnx.Param` as a format."""

    arrays = (ArrayFormat("", ()),)

    def __init__(self, variable: nnx.Variable) -> None:
        self._variable = variable

    def operand(self) -> Any:
        return self._variable.get_value()

    @property
    def variables(self) -> list[nnx.Variable]:
        return [self._variable]


Weight = nnx.Variable | WeightFormat


def format_of(weight: Weight) -> WeightFormat:
    return weight if isinstance(weight, WeightFormat) else Dense(weight)


def operand(weight: Weight) -> Any:
    """Returns a weight as the operators take it."""
    return format_of(weight).operand()


def expert_operands(stacks: Sequence[Weight]) -> list[Any]:
    """Returns stacks of experts for a batch that has no unfused form of `routed_mlp`."""
    if not all(format_of(stack).fusable for stack in stacks):
        raise ConfigError("a stack of experts must be in a format that is `fusable`")
    return list(map(operand, stacks))


def metadata(weight: Weight) -> Mapping[str, Any]:
    """Returns a weight's `logical_axes`, and on a mesh `unpadded_shape`, `placed_shape` and `kept_whole`."""
    return format_of(weight).variables[0].get_metadata()


def unpadded_shape(variable: nnx.Variable) -> tuple[int, ...]:
    """Returns the shape of a variable's array without the padding that a mesh has added."""
    return tuple(variable.get_metadata().get("unpadded_shape", variable.get_value().shape))


def spec_of(weight: Weight) -> PartitionSpec:
    known = metadata(weight)
    return PartitionSpec() if known.get("kept_whole") else partition_spec(known["logical_axes"], STAGE_AXES)


def named_weights(module: Any, prefix: str = "", whole: bool = False) -> Iterator[tuple[str, Any]]:
    """Yields every variable with its dotted path, in the order of the module's pytree leaves.

    With `whole`, the variables of a `WeightFormat` come as that one object.
    """
    leaf = Weight if whole else nnx.Variable
    for path, variable in jax.tree.leaves_with_path(module, is_leaf=lambda x: isinstance(x, leaf)):
        yield prefix + jax.tree_util.keystr(path, simple=True, separator="."), variable
