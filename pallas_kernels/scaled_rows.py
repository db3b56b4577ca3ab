"""Rows of the KV cache in 8 bits, each with its own scales.

A row of one key head is stored as its `width` codes, two BF16 scales, and any padding. The first scale is
for the channels before `split`, and the second for the rest: MLA's latent and shared key, or GQA's key and
value, can differ in size by any factor. The scales lie in the row, so whatever moves rows moves them too.
"""

import dataclasses
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

CODE_DTYPES = {"fp8": np.dtype(np.uint8), "int8": np.dtype(np.int8)}
SCALE_BYTES = 4
AnyArray = TypeVar("AnyArray", Array, np.ndarray)

# As the bits of float32 values:
_SMALLEST, _INFINITY, _NAN = 1 << 23, 255 << 23, 0x7FC00000


@dataclasses.dataclass(frozen=True)
class ScaledDtype:
    """The layout of a scaled row. It takes the place of a dtype, as it says how values are stored.

    An FP8 (E4M3) scale is a power of two, so decoded values are exact in BF16. An INT8 scale is the largest
    magnitude over 127, rounded up to BF16. A part of a row with a value that is not finite decodes to NaN.
    """

    codes: np.dtype
    """One of `CODE_DTYPES`."""
    width: int
    split: int = 0
    padding: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "codes", np.dtype(self.codes))
        if self.codes not in CODE_DTYPES.values():
            raise ValueError(f"scaled rows hold FP8 in uint8, or int8, not {self.codes}")
        if self.width < 1 or not 0 <= self.split <= self.width or self.padding < 0:
            raise ValueError(
                f"a row of {self.width} cannot be split at {self.split}, padded by {self.padding}"
            )

    @property
    def is_fp8(self) -> bool:
        return self.codes == np.uint8

    @property
    def row_bytes(self) -> int:
        return self.width + SCALE_BYTES + self.padding

    def padded_to(self, multiple: int) -> "ScaledDtype":
        return dataclasses.replace(self, padding=-(self.width + SCALE_BYTES) % multiple)

    def encode(self, rows: AnyArray) -> AnyArray:
        """Rounds `[..., width]` values, and returns `[..., row_bytes]` bytes."""
        xp, rows = _module_of(rows), rows.astype(np.float32)
        sizes = rows.view(np.int32) & 0x7FFFFFFF  # as integers, a NaN is the largest
        # Masked, since XLA for GPUs fails to compile the reduction of a slice of a concatenation.
        parts = xp.where(self._is_first, sizes, 0), xp.where(self._is_first, 0, sizes)
        largest = xp.stack([part.max(axis=-1) for part in parts], axis=-1)
        bits = xp.where(largest < _INFINITY, xp.maximum(self._scale_bits(largest), _SMALLEST), _NAN)
        scaled = rows * self._for_each_channel(1 / bits.view(np.float32))
        scaled = xp.where(xp.isnan(scaled), 0, scaled)
        codes = scaled.astype(jnp.float8_e4m3fn) if self.is_fp8 else xp.rint(scaled).astype(np.int8)
        scales = xp.stack([bits >> 16 & 255, bits >> 24], axis=-1).reshape(*bits.shape[:-1], SCALE_BYTES)
        rest = xp.pad(scales.astype(np.uint8), [(0, 0)] * (rows.ndim - 1) + [(0, self.padding)])
        return xp.concatenate([codes.view(self.codes), rest.view(self.codes)], axis=-1)

    def decode(self, data: AnyArray) -> AnyArray:
        """Returns the float32 values of `[..., row_bytes]` bytes."""
        codes, scales = data[..., : self.width], data[..., self.width : self.width + SCALE_BYTES]
        scales = scales.astype(np.int32) & 255
        bits = scales[..., ::2] << 16 | scales[..., 1::2] << 24
        values = (codes.view(jnp.float8_e4m3fn) if self.is_fp8 else codes).astype(np.float32)
        return values * self._for_each_channel(bits.view(np.float32))

    def _scale_bits(self, largest: Any) -> Any:
        largest = _module_of(largest).minimum(largest, _INFINITY)
        if self.is_fp8:  # the least power of two that brings the largest down to 448, which is 1.75 * 2^8
            return (((largest + 0x1FFFFF) >> 23) - 8) << 23
        exact = largest.view(np.float32) * np.float32(1 / 127)
        return (exact.view(np.int32) + 0xFFFF) & -0x10000

    @property
    def _is_first(self) -> np.ndarray:
        return np.arange(self.width) < self.split

    def _for_each_channel(self, scales: Any) -> Any:
        return _module_of(scales).where(self._is_first, scales[..., :1], scales[..., 1:])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScaledPool:
    """A pool of scaled rows, or some of its rows. Its shape is that of the values."""

    data: Shaped[Any, "*rows row_bytes"]
    dtype: ScaledDtype = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.dtype.width

    @property
    def ndim(self) -> int:
        return self.data.ndim

    def __len__(self) -> int:
        return self.data.shape[0]

    def __getitem__(self, rows: Any) -> "ScaledPool":
        """Indexes the axes before the last."""
        return self._with(self.data[(*np.index_exp[rows], ..., slice(None))])

    def reshape(self, *shape: int) -> "ScaledPool":
        """Reshapes the axes before the last."""
        if shape[-1] != self.dtype.width:
            raise ValueError(f"scaled rows of {self.dtype.width} cannot take the shape {list(shape)}")
        return self._with(self.data.reshape(*shape[:-1], self.dtype.row_bytes))

    def _with(self, data: Any) -> "ScaledPool":
        return ScaledPool(data, self.dtype)


def _module_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else jnp
