"""Quantised weights as a model holds them: the arrays of one of `pallas_kernels`' formats."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

import pallas_kernels as pk
from hla_jax.layers.lora import base_of
from hla_jax.layers.weights import ArrayFormat, Axis, Packed, WeightFormat, metadata, named_weights
from pallas_kernels.matmul.formats import Quantized
from sharding import LOGICAL_AXES, collectives

_FOUR_BITS = pk.Int4, pk.Mxfp4, pk.Nvfp4
_TAKE_INT8_INPUTS = pk.Int8, *_FOUR_BITS
_BYTE_SCALES = pk.Mxfp4, pk.Mxfp8, pk.Nvfp4


@dataclass(frozen=True)
class Encoding:
    """A format in memory. Many of the ways in which checkpoints store a matrix map onto the same one."""

    kind: type[Quantized]
    block: tuple[int, int | None]
    """The rows and columns that share a scale. None stands for the whole row."""
    has_zero: bool = False
    reordered: bool = False
    """Whether the columns are sorted by their group, as GPTQ's `desc_act` needs. `order` has their places."""

    @property
    def codes_per_byte(self) -> int:
        return 2 if self.kind in _FOUR_BITS else 1

    @functools.cached_property
    def arrays(self) -> dict[str, ArrayFormat]:
        blocks: dict[str, tuple[int | None, ...]] = {"packed": (1, self.codes_per_byte), "scale": self.block}
        blocks |= {"zero": self.block} if self.has_zero else {}
        blocks |= {"row_scale": (1, None)} if self.kind is pk.Nvfp4 else {}
        blocks |= {"order": (None, 1)} if self.reordered else {}
        return {attribute: ArrayFormat(attribute, block) for attribute, block in blocks.items()}

    def dtype_of(self, attribute: str, bf16_scales: bool = False) -> DTypeLike:
        """Returns an array's dtype. Only the integer formats can keep their scales in BF16."""
        if attribute == "packed":
            return jnp.int8 if self.kind is pk.Int8 else jnp.uint8
        if attribute == "scale" and self.kind in _BYTE_SCALES:
            return jnp.uint8
        if attribute == "scale" and bf16_scales and self.kind is not pk.Fp8:
            return jnp.bfloat16
        return {"zero": jnp.int8, "order": jnp.int32}.get(attribute, jnp.float32)

    def holds(self, inputs: int) -> bool:
        """Whether rows of this length are whole bytes and whole groups. Only FP8 has partial blocks."""
        return self.kind is pk.Fp8 or not (inputs % self.codes_per_byte or inputs % (self.block[1] or 1))


MXFP4 = Encoding(pk.Mxfp4, pk.Mxfp4.block)


class QuantisedWeight(WeightFormat, nnx.Module):
    """A matrix, or a stack of experts, that stays packed. It takes the place of a declared `weight`."""

    packed: Packed
    scale: Packed
    order: Packed

    def __init__(self, encoding: Encoding, *axes: Axis, bf16_scales: bool = False) -> None:
        self.encoding, self.arrays = encoding, tuple(encoding.arrays.values())
        self.int8_inputs = False
        self.fusable = self.splits_columns = not encoding.reordered
        shape, names = zip(*axes, strict=True)
        if names[0] != "experts":  # a mesh splits a stack only between its experts
            self.split_block = encoding.block[0], encoding.block[1] or encoding.codes_per_byte
        for array in self.arrays:
            dtype = encoding.dtype_of(array.attribute, bf16_scales)
            described = jax.ShapeDtypeStruct(array.shape_for(shape), dtype)
            setattr(self, array.attribute, Packed(described, logical_axes=array.axes_for(names)))

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a scale, in this device's part of the matrix."""
        return self.operand().block

    def operand(self) -> Any:
        kind, (rows, columns) = self.encoding.kind, self.encoding.block
        fields = {name: getattr(self, name).get_value() for name in self.encoding.arrays if name != "order"}
        if kind is pk.Fp8:
            fields["block"] = rows, columns or fields["packed"].shape[-1]
        if self.int8_inputs:
            fields["int8_inputs"] = True
        return kind(**fields)

    def multiply(self, x: Array, matmul: Callable[[Array, Any], Array]) -> Array:
        if self.encoding.reordered:
            order, known = self.order.get_value()[0], metadata(self)
            if known.get("kept_whole") and known["logical_axes"][1] == "mlp":
                # `x` has only this device's hidden units. The others count as zero in its term of the sum.
                order -= collectives.index(LOGICAL_AXES["mlp"]) * x.shape[-1]
            x = x.at[..., order].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return matmul(x, self.operand())


def mxfp4_weight(*axes: Axis) -> QuantisedWeight:
    return QuantisedWeight(MXFP4, *axes)


def round_activations(model: nnx.Module) -> int:
    """Makes products round their inputs to INT8, in every format that can. Returns how many weights do."""
    able = [each for each in _quantised_weights(model) if each.encoding.kind in _TAKE_INT8_INPUTS]
    for weight in able:
        weight.int8_inputs = True
    return len(able)


def activation_settings(model: nnx.Module) -> dict[str, str]:
    """Returns `activations` as `load` takes it, if it changes this model's results."""
    return {"activations": "int8"} if any(each.int8_inputs for each in _quantised_weights(model)) else {}


def _quantised_weights(model: nnx.Module) -> list[QuantisedWeight]:
    weights = (base_of(weight) for _, weight in named_weights(model, whole=True))
    return [weight for weight in weights if isinstance(weight, QuantisedWeight)]
