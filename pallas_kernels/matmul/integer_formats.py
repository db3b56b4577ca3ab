"""Weights as integers with a scale for each group of a row: INT8 and INT4."""

import abc
import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.errors import require_shape
from pallas_kernels.matmul.formats import Quantized, nibbles, scaled_groups, static_field

INT4_OFFSET = 8


@dataclasses.dataclass(frozen=True)
class Integers(Quantized):
    """A value is `(code - zero) * scale`. A row has one group, or several of equal length."""

    packed_dtype: ClassVar[DTypeLike]
    packed: Int[Array, "*stack outputs bytes"]
    scale: Float[Array, "*stack outputs groups"]
    """Float32 or BF16."""
    zero: Int[Array, "*stack outputs groups"] | None = None
    """The zero points, in int8 and within the range of the codes. None stands for 0."""
    int8_inputs: bool = static_field(False)

    @property
    def block(self) -> tuple[int, int]:
        return 1, self.shape[-1] // self.scale.shape[-1]

    @abc.abstractmethod
    def codes(self) -> Int[Array, "*stack outputs inputs"]:
        """Returns the signed integers in int8."""

    def unpack(self) -> Float[Array, "*stack outputs inputs"]:
        values = self.codes().astype(jnp.float32)
        if self.zero is not None:
            values -= jnp.repeat(self.zero, self.block[1], axis=-1)
        return scaled_groups(values, self.scale.astype(jnp.float32))

    def validate(self, name: str) -> None:
        if self.packed.dtype != self.packed_dtype or self.scale.dtype not in (jnp.float32, jnp.bfloat16):
            codes = jnp.dtype(self.packed_dtype)
            raise ValueError(f"{name} must have its codes in {codes}, and its scales in float32 or bfloat16")
        require_shape(f"the scale of {name}", self.scale, (*self.shape[:-1], None))
        if not (groups := self.scale.shape[-1]) or self.shape[-1] % groups:
            raise ValueError(f"the {self.shape[-1]} inputs of {name} do not divide into {groups} groups")
        if self.zero is not None:
            require_shape(f"the zero point of {name}", self.zero, self.scale.shape)
            if self.zero.dtype != jnp.int8:
                raise ValueError(f"the zero point of {name} must be int8")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int8(Integers):
    """Eight-bit integers, in int8."""

    name = "int8"
    packed_dtype = jnp.int8

    def codes(self) -> Int[Array, "*stack outputs inputs"]:
        return self.packed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int4(Integers):
    """Integers from -8 to 7, two to a uint8 and the low nibble first. A nibble holds its integer plus 8."""

    name = "int4"
    packed_dtype = jnp.uint8

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.packed.shape[:-1], 2 * self.packed.shape[-1])

    def codes(self) -> Int[Array, "*stack outputs inputs"]:
        return nibbles(self.packed).astype(jnp.int8) - INT4_OFFSET
