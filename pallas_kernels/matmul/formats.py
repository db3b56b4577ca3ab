"""The forms in which a weight matrix is stored."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, UInt8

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


Weight = Float[Array, "*stack outputs inputs"] | Mxfp4


def unpacked(weight: Weight) -> Array:
    return weight.unpack() if isinstance(weight, Mxfp4) else weight


def require_weight(name: str, weight: Weight, shape: tuple[int | None, ...]) -> None:
    require_shape(name, weight, shape)
    if 0 in weight.shape:
        raise ValueError(f"{name} is empty: its shape is {list(weight.shape)}")
    if not isinstance(weight, Mxfp4):
        if not jnp.issubdtype(weight.dtype, jnp.floating):
            raise ValueError(f"{name} is {weight.dtype}; give floats, or an Mxfp4")
        return
    if weight.packed.dtype != jnp.uint8 or weight.scale.dtype != jnp.uint8:
        raise ValueError(f"both parts of {name} must be uint8")
    if weight.shape[-1] % MXFP4_GROUP:
        raise ValueError(f"{name} has {weight.shape[-1]} inputs, not a multiple of {MXFP4_GROUP}")
    require_shape(f"the scale of {name}", weight.scale, (*weight.shape[:-1], weight.shape[-1] // MXFP4_GROUP))
