"""Quantised weight formats: MXFP4 and block-scaled FP8."""

import abc
import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, UInt8

from pallas_kernels.errors import require_shape

MXFP4_GROUP = 32


class Quantized(abc.ABC):
    """A matrix, or a stack of them, as packed codes with a scale for each block. It is a pytree."""

    name: ClassVar[str]
    """The key under which each backend lists its reader of this format."""
    packed: Array
    scale: Array
    block: tuple[int, int]
    """The rows and columns that share a scale."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.packed.shape

    def __getitem__(self, index: Any) -> Self:
        """Picks some matrices of a stack."""
        return jax.tree.map(lambda part: part[index], self)

    def by_row(self) -> Self:
        """Returns the same weight with per-row scales, so that it can be split at any row."""
        return self

    @abc.abstractmethod
    def unpack(self) -> Float[Array, "*stack outputs inputs"]:
        """Returns the exact values in float32."""

    @abc.abstractmethod
    def validate(self, name: str) -> None:
        """Raises a `ValueError` about `name` if the codes and scales have wrong dtypes or shapes."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mxfp4(Quantized):
    """Four-bit floats (E2M1), low nibble first, with a power-of-two scale (E8M0) for every 32 values."""

    name = "mxfp4"
    block = 1, MXFP4_GROUP
    packed: UInt8[Array, "*stack outputs half_inputs"]
    scale: UInt8[Array, "*stack outputs groups"]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.packed.shape[:-1], 2 * self.packed.shape[-1])

    def unpack(self) -> Float[Array, "*stack outputs inputs"]:
        """Returns the exact values in float32. Scale byte 255 stands for NaN."""
        codes = jnp.stack([self.packed & 15, self.packed >> 4], axis=-1).astype(jnp.uint32)
        level = codes & 7
        # From level 2 up, a code is a float32's lowest exponent bits and highest fraction bit.
        magnitude = jnp.where(level < 2, level * (126 << 23), (level + 252) << 22)
        values = lax.bitcast_convert_type(magnitude | (codes >> 3) << 31, jnp.float32)
        scale = lax.bitcast_convert_type(self.scale.astype(jnp.uint32) << 23, jnp.float32)
        scale = jnp.where(self.scale == 255, jnp.nan, scale)
        return (values.reshape(*scale.shape, MXFP4_GROUP) * scale[..., None]).reshape(self.shape)

    def validate(self, name: str) -> None:
        if self.packed.dtype != jnp.uint8 or self.scale.dtype != jnp.uint8:
            raise ValueError(f"both parts of {name} must be uint8")
        if self.shape[-1] % MXFP4_GROUP:
            raise ValueError(f"{name} has {self.shape[-1]} inputs, not a multiple of {MXFP4_GROUP}")
        require_shape(f"the scale of {name}", self.scale, scale_shape(self.shape, self.block))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8(Quantized):
    """The bytes of eight-bit floats (E4M3), with a scale for every block of rows and columns.

    The last blocks may be partial. The codes for NaN, 127 and 255, must not occur.
    """

    name = "fp8"
    packed: UInt8[Array, "*stack outputs inputs"]
    scale: Float32[Array, "*stack row_blocks column_blocks"]
    block: tuple[int, int] = dataclasses.field(default=(128, 128), metadata={"static": True})

    def by_row(self) -> Self:
        scale = jnp.repeat(self.scale, self.block[0], axis=-2)[..., : self.shape[-2], :]
        return type(self)(self.packed, scale, (1, self.block[1]))

    def scale_of_each(self) -> Float32[Array, "*stack outputs inputs"]:
        return jnp.repeat(self.by_row().scale, self.block[1], axis=-1)[..., : self.shape[-1]]

    def unpack(self) -> Float[Array, "*stack outputs inputs"]:
        scale = self.scale_of_each()
        return lax.bitcast_convert_type(self.packed, jnp.float8_e4m3fn).astype(jnp.float32) * scale

    def validate(self, name: str) -> None:
        if self.packed.dtype != jnp.uint8 or self.scale.dtype != jnp.float32:
            raise ValueError(f"{name} must have its codes in uint8, and its scales in float32")
        if len(self.block) != 2 or min(self.block) < 1:
            raise ValueError(f"the block of {name} must have two sides of at least 1, not {self.block}")
        require_shape(f"the scale of {name}", self.scale, scale_shape(self.shape, self.block))


def scale_shape(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


Weight = Float[Array, "*stack outputs inputs"] | Quantized


def quantized(weight: Weight) -> Quantized | None:
    """Returns the weight if it is quantised, and None if it is an array of floats."""
    return weight if isinstance(weight, Quantized) else None


def format_name(weight: Weight) -> str:
    return held.name if (held := quantized(weight)) else "dense"


def unpacked(weight: Any) -> Array:
    return held.unpack() if (held := quantized(weight)) else weight


def needs_widening(weight: Any, dtype: Any) -> bool:
    """Whether a matmul in `dtype` must first unpack or convert the weight."""
    return bool(quantized(weight)) or weight.dtype != dtype


def require_weight(name: str, weight: Any, shape: tuple[int | None, ...]) -> None:
    require_shape(name, weight, shape)
    if 0 in weight.shape:
        raise ValueError(f"{name} is empty: its shape is {list(weight.shape)}")
    if held := quantized(weight):
        held.validate(name)
    elif not jnp.issubdtype(weight.dtype, jnp.floating):
        raise ValueError(f"{name} is {weight.dtype}; give floats, an Mxfp4 or an Fp8")
