"""What every quantised weight has, and the formats of small floats: MXFP4, NVFP4, FP8 and MXFP8."""

import abc
import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, UInt8

from pallas_kernels.errors import require_shape

MXFP4_GROUP = MXFP8_GROUP = 32
NVFP4_GROUP = 16


def static_field(default: Any) -> Any:
    """Declares a field that belongs to a pytree's structure, and not to its arrays."""
    return dataclasses.field(default=default, metadata={"static": True})


class Quantized(abc.ABC):
    """A matrix, or a stack of them, as packed codes with a scale for each block. It is a pytree."""

    name: ClassVar[str]
    """The key under which each backend lists its reader of this format."""
    packed: Array
    scale: Array
    int8_inputs: bool = False
    """Whether a product first rounds its inputs to INT8. Formats whose codes are small integers have it."""

    if TYPE_CHECKING:  # a field in some formats, and a property in others

        @property
        def block(self) -> tuple[int, int]:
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
    int8_inputs: bool = static_field(False)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.packed.shape[:-1], 2 * self.packed.shape[-1])

    def unpack(self) -> Float[Array, "*stack outputs inputs"]:
        """Returns the exact values in float32. Scale byte 255 stands for NaN."""
        return scaled_groups(_e2m1(nibbles(self.packed)), _e8m0(self.scale))

    def validate(self, name: str) -> None:
        _require_byte_scales(name, self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Nvfp4(Quantized):
    """Four-bit floats (E2M1), low nibble first, with the byte of an E4M3 scale for every 16 values.

    Each scale is multiplied by its row's `row_scale`, which checkpoints have once for a whole matrix.
    """

    name = "nvfp4"
    block = 1, NVFP4_GROUP
    packed: UInt8[Array, "*stack outputs half_inputs"]
    scale: UInt8[Array, "*stack outputs groups"]
    row_scale: Float32[Array, "*stack outputs 1"]
    int8_inputs: bool = static_field(False)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.packed.shape[:-1], 2 * self.packed.shape[-1])

    def unpack(self) -> Float[Array, "*stack outputs inputs"]:
        return scaled_groups(_e2m1(nibbles(self.packed)), _e4m3(self.scale) * self.row_scale)

    def validate(self, name: str) -> None:
        _require_byte_scales(name, self)
        if self.row_scale.dtype != jnp.float32:
            raise ValueError(f"the row scale of {name} must be float32")
        require_shape(f"the row scale of {name}", self.row_scale, (*self.shape[:-1], 1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8(Quantized):
    """The bytes of eight-bit floats (E4M3), with a scale for every block of rows and columns.

    The last blocks may be partial. The codes for NaN, 127 and 255, must not occur.
    """

    name = "fp8"
    packed: UInt8[Array, "*stack outputs inputs"]
    scale: Float32[Array, "*stack row_blocks column_blocks"]
    block: tuple[int, int] = static_field((128, 128))

    def by_row(self) -> Self:
        scale = jnp.repeat(self.scale, self.block[0], axis=-2)[..., : self.shape[-2], :]
        return type(self)(self.packed, scale, (1, self.block[1]))

    def scale_of_each(self) -> Float32[Array, "*stack outputs inputs"]:
        return jnp.repeat(self.by_row().scale, self.block[1], axis=-1)[..., : self.shape[-1]]

    def unpack(self) -> Float[Array, "*stack outputs inputs"]:
        return _e4m3(self.packed) * self.scale_of_each()

    def validate(self, name: str) -> None:
        if self.packed.dtype != jnp.uint8 or self.scale.dtype != jnp.float32:
            raise ValueError(f"{name} must have its codes in uint8, and its scales in float32")
        if len(self.block) != 2 or min(self.block) < 1:
            raise ValueError(f"the block of {name} must have two sides of at least 1, not {self.block}")
        require_shape(f"the scale of {name}", self.scale, scale_shape(self.shape, self.block))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mxfp8(Quantized):
    """The bytes of eight-bit floats (E4M3), with a power-of-two scale (E8M0) for every 32 values.

    The codes for NaN, 127 and 255, must not occur.
    """

    name = "mxfp8"
    block = 1, MXFP8_GROUP
    packed: UInt8[Array, "*stack outputs inputs"]
    scale: UInt8[Array, "*stack outputs groups"]

    def unpack(self) -> Float[Array, "*stack outputs inputs"]:
        return scaled_groups(_e4m3(self.packed), _e8m0(self.scale))

    def validate(self, name: str) -> None:
        _require_byte_scales(name, self)


def nibbles(packed: UInt8[Array, "*rows bytes"]) -> UInt8[Array, "*rows codes"]:
    """Returns the four-bit codes of each byte, the low one first."""
    return jnp.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def scaled_groups(values: Float[Array, "*rows inputs"], scale: Float[Array, "*rows groups"]) -> Array:
    """Multiplies each of a row's equal groups of values by its scale."""
    return (values.reshape(*scale.shape, -1) * scale[..., None]).reshape(values.shape)


def _e2m1(codes: Array) -> Array:
    codes = codes.astype(jnp.uint32)
    level = codes & 7
    # From level 2 up, a code is a float32's lowest exponent bits and highest fraction bit.
    magnitude = jnp.where(level < 2, level * (126 << 23), (level + 252) << 22)
    return lax.bitcast_convert_type(magnitude | (codes >> 3) << 31, jnp.float32)


def _e4m3(codes: Array) -> Array:
    return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)


def _e8m0(codes: Array) -> Array:
    powers = lax.bitcast_convert_type(codes.astype(jnp.uint32) << 23, jnp.float32)
    return jnp.where(codes == 255, jnp.nan, powers)


def _require_byte_scales(name: str, weight: Quantized) -> None:
    if weight.packed.dtype != jnp.uint8 or weight.scale.dtype != jnp.uint8:
        raise ValueError(f"both parts of {name} must be uint8")
    if weight.shape[-1] % weight.block[1]:
        raise ValueError(f"{name} has {weight.shape[-1]} inputs, not a multiple of {weight.block[1]}")
    require_shape(f"the scale of {name}", weight.scale, scale_shape(weight.shape, weight.block))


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
        raise ValueError(f"{name} is {weight.dtype}; give floats, or a quantised format such as Int8")
