"""The forms in which a weight matrix is stored."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, UInt8

from pallas_kernels.errors import require_shape

MXFP4_GROUP = 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mxfp4:
    """Four-bit floats (E2M1), low nibble first, with a power-of-two scale (E8M0) for every 32."""

    packed: UInt8[Array, "*stack outputs half_inputs"]
    scale: UInt8[Array, "*stack outputs groups"]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.packed.shape[:-1], 2 * self.packed.shape[-1])

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.packed[index], self.scale[index])

    def unpack(self) -> Float[Array, "*stack outputs inputs"]:
        """The exact values in float32. Scale byte 255 stands for NaN."""
        codes = jnp.stack([self.packed & 15, self.packed >> 4], axis=-1).astype(jnp.uint32)
        level = codes & 7
        # From level 2 up, a code is a float32's lowest exponent bits and highest fraction bit.
        magnitude = jnp.where(level < 2, level * (126 << 23), (level + 252) << 22)
        values = lax.bitcast_convert_type(magnitude | (codes >> 3) << 31, jnp.float32)
        scale = lax.bitcast_convert_type(self.scale.astype(jnp.uint32) << 23, jnp.float32)
        scale = jnp.where(self.scale == 255, jnp.nan, scale)
        return (values.reshape(*scale.shape, MXFP4_GROUP) * scale[..., None]).reshape(self.shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8:
    """The bytes of eight-bit floats (E4M3), with a scale for every block of rows and columns.

    The last blocks may be partial. The codes for NaN, 127 and 255, must not occur.
    """

    packed: UInt8[Array, "*stack outputs inputs"]
    scale: Float32[Array, "*stack row_blocks column_blocks"]
    block: tuple[int, int] = dataclasses.field(default=(128, 128), metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.packed.shape

    def __getitem__(self, index: Any) -> Self:
        """Some matrices of a stack."""
        return type(self)(self.packed[index], self.scale[index], self.block)

    def by_row(self) -> Self:
        """The same values with scales for each row, so that it can be cut between any two."""
        scale = jnp.repeat(self.scale, self.block[0], axis=-2)[..., : self.shape[-2], :]
        return type(self)(self.packed, scale, (1, self.block[1]))

    def scale_of_each(self) -> Float32[Array, "*stack outputs inputs"]:
        return jnp.repeat(self.by_row().scale, self.block[1], axis=-1)[..., : self.shape[-1]]

    def unpack(self) -> Float[Array, "*stack outputs inputs"]:
        scale = self.scale_of_each()
        return lax.bitcast_convert_type(self.packed, jnp.float8_e4m3fn).astype(jnp.float32) * scale


def fp8_scale_shape(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))


Weight = Float[Array, "*stack outputs inputs"] | Mxfp4 | Fp8


def unpacked(weight: Weight) -> Array:
    return weight.unpack() if isinstance(weight, Mxfp4 | Fp8) else weight


def require_weight(name: str, weight: Weight, shape: tuple[int | None, ...]) -> None:
    require_shape(name, weight, shape)
    if 0 in weight.shape:
        raise ValueError(f"{name} is empty: its shape is {list(weight.shape)}")
    if isinstance(weight, Mxfp4):
        _require_mxfp4(name, weight)
    elif isinstance(weight, Fp8):
        _require_fp8(name, weight)
    elif not jnp.issubdtype(weight.dtype, jnp.floating):
        raise ValueError(f"{name} is {weight.dtype}; give floats, an Mxfp4 or an Fp8")


def _require_fp8(name: str, weight: Fp8) -> None:
    if weight.packed.dtype != jnp.uint8 or weight.scale.dtype != jnp.float32:
        raise ValueError(f"{name} must have its codes in uint8, and its scales in float32")
    if len(weight.block) != 2 or min(weight.block) < 1:
        raise ValueError(f"the block of {name} must have two sides of at least 1, not {weight.block}")
    require_shape(f"the scale of {name}", weight.scale, fp8_scale_shape(weight.shape, weight.block))


def _require_mxfp4(name: str, weight: Mxfp4) -> None:
    if weight.packed.dtype != jnp.uint8 or weight.scale.dtype != jnp.uint8:
        raise ValueError(f"both parts of {name} must be uint8")
    if weight.shape[-1] % MXFP4_GROUP:
        raise ValueError(f"{name} has {weight.shape[-1]} inputs, not a multiple of {MXFP4_GROUP}")
    require_shape(f"the scale of {name}", weight.scale, (*weight.shape[:-1], weight.shape[-1] // MXFP4_GROUP))
