"""How a kernel reads a tile of weights, in each format. Packed ones are unpacked on the chip."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from pallas_kernels.matmul.formats import MXFP4_GROUP, Mxfp4, format_name, needs_widening
from pallas_kernels.matmul.tile_shapes import Tiling, tiling_for
from pallas_kernels.tiles.access import Index, Span, clamp, divide, dot, load, minifloats, product_dtype
from pallas_kernels.tiles.functions import ptx
from pallas_kernels.tiles.targets import MIN_TILE, Target, side

# Pallas has 32-bit offsets for arrays of up to 4 GiB, but they are signed: bytes past 2 GiB are missed.
BEYOND_BYTE_OFFSETS = range(2**31 + 1, 2**32 + 1)


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads a dense weight. Subclasses read packed weights, with `parts` values in each word.

    Each part gets a product of its own with the matching columns of `x`, which costs less than interleaving.
    """

    scales_products: ClassVar[bool] = False
    """Whether a block's scale multiplies its product, so that a step must stay within one block."""

    target: Target
    dtype: Any  # of both operands
    parts: int
    words: int  # per row of the weight
    block: int  # no step crosses a multiple of this many words
    columns: int
    depth: int  # words per step
    tiling: Tiling

    @property
    def steps(self) -> int:
        blocks, rest = divmod(self.words, self.block)
        return blocks * -(-self.block // self.depth) - (-rest // self.depth)

    def span(self, step: Index) -> Span:
        if self.block % self.depth == 0 or self.block >= self.words:
            return Span.nth(step, self.depth, self.words)
        block, within = divide(step, -(-self.block // self.depth))
        start = block * self.block + within * self.depth
        left_in_block = clamp(self.words - start, self.block - within * self.depth)
        return Span(start, self.depth, clamp(left_in_block, self.depth))

    def add_product(
        self,
        total: Array,
        x: list[Array],
        weight: Any,
        matrix: Index,
        rows: Span,
        words: Span,
        early: Array | None,
    ) -> Array:
        """Adds the parts of `x` times a tile of `weight`, which holds references, to `total`."""
        return total + self._dot(x[0], load(weight, matrix, rows, words))

    def early(self, weight: Any, matrix: Index, rows: Span, step: Index) -> Array | None:
        """Loads a step's scales one step ahead. A GPU's compiler prefetches only larger tiles."""
        return None

    def _dot(self, x: Array, values: Array) -> Array:
        values = values.astype(self.dtype)
        return dot(values, x.T) if self.tiling.transposed else dot(x, values.T)

    def _values(self, words: Array, part: int, bits: int, exponent_bits: int) -> Array:
        in_pairs = self.target.is_real_gpu and self.dtype == jnp.bfloat16
        return (_pairs_of_minifloats if in_pairs else minifloats)(words, part, bits, exponent_bits)


class _Fp8Reader(Reader):
    scales_products = True  # a scaled code is not exact in BF16

    def add_product(
        self, total: Array, x: list[Array], weight: Any, matrix: Index, rows: Span, words: Span, early: Any
    ) -> Array:
        block, codes = divide(words.start, self.block)[0], load(weight.packed, matrix, rows, words)
        products = [self._dot(part, self._values(codes, n, 8, 4)) for n, part in enumerate(x)]
        by_row = weight.block[0] == 1
        scale = load(weight.scale, matrix, rows if by_row else divide(rows.start, weight.block[0])[0], block)
        return total + sum(products[1:], products[0]) * (
            scale[:, None] if by_row and self.tiling.transposed else scale
        )


class _Mxfp4Reader(Reader):
    def add_product(
        self, total: Array, x: list[Array], weight: Any, matrix: Index, rows: Span, words: Span, early: Any
    ) -> Array:
        codes = load(weight.packed, matrix, rows, words)
        scale = self._powers(self._exponents(weight, matrix, rows, words) if early is None else early)
        for n, part in enumerate(x):
            values = self._values(codes, n, 4, 2)
            total += self._dot(part, values * scale.astype(values.dtype))
        return total

    def early(self, weight: Any, matrix: Index, rows: Span, step: Index) -> Array | None:
        if self.target.chip != "gpu":
            return None
        return self._exponents(weight, matrix, rows, self.span(clamp(step, self.steps - 1)))

    def _exponents(self, weight: Mxfp4, matrix: Index, rows: Span, words: Span) -> Array:
        shared = MXFP4_GROUP // self.parts
        groups = Span(divide(words.start, shared)[0], words.size // shared, divide(words.real, shared)[0])
        return load(weight.scale, matrix, rows, groups)

    def _powers(self, exponents: Array) -> Array:
        """Expands E8M0 exponents to a float32 scale for each word."""
        shared = MXFP4_GROUP // self.parts
        powers = lax.bitcast_convert_type(exponents.astype(jnp.int32) << 23, jnp.float32)
        powers += 0 * powers  # byte 255 has become infinity, and stands for NaN
        return jnp.broadcast_to(powers[:, :, None], (*powers.shape, shared)).reshape(self.columns, self.depth)


_READERS = {"dense": Reader, "fp8": _Fp8Reader, "mxfp4": _Mxfp4Reader}


def _pairs_of_minifloats(words: Array, part: int, bits: int, exponent_bits: int) -> Array:
    """Decodes like `minifloats`, but to BF16 in pairs. It needs subnormals, which the interpreter lacks."""
    both, gap = 0x10001, 8 - exponent_bits
    magnitude, factor = (1 << bits - 1) - 1 << 16 - bits - gap, 255 - 2 ** (exponent_bits - 1) << 7
    code = f"""{{
        .reg .b32 sign, rest, factor;
        shl.b32 sign, $1, {16 - bits * (part + 1)};
        shr.b32 rest, sign, {gap};
        and.b32 rest, rest, {magnitude * both};
        and.b32 sign, sign, {0x8000 * both};
        or.b32 rest, rest, sign;
        mov.b32 factor, {factor * both};
        mul.rn.bf16x2 $0, rest, factor;
    }}"""
    return ptx(code, words.astype(jnp.int16), jnp.bfloat16)


def make_reader(
    target: Target, weight: Any, x: Array, rows: int, share: int, weights: int
) -> tuple[Any, Reader]:
    """Returns the weight in the kernel's layout, and its reader, for tiles of `rows` rows.

    A core's `share` of the outputs narrows the tiles. `weights` counts the stacks that are read together.
    """
    reader, stored = _READERS[format_name(weight)], weight
    if reader is Reader:
        dtype, parts = product_dtype(x.dtype, weight.dtype), 1
    else:
        stored = _addressable(weight)
        dtype, parts = product_dtype(x.dtype), weight.shape[-1] // stored.packed.shape[-1]
    words = weight.shape[-1] // parts
    block = weight.block[1] // parts if reader.scales_products else words
    tiling = tiling_for(target, weight, dtype, rows, parts)
    depth = side(min(words, block), tiling.inputs // parts)
    columns = side(weight.shape[1], min(tiling.columns // weights, max(share, tiling.min_columns)))
    if target.unpacked_values and needs_widening(weight, dtype):
        columns = side(columns, target.unpacked_values // (depth * weights), MIN_TILE)
    if reader.scales_products and weight.block[0] % columns:
        stored = stored.by_row()
    return stored, reader(target, dtype, parts, words, block, columns, depth, tiling)


def _addressable(weight: Any) -> Any:
    """Views the codes as int16 if byte offsets into them would overflow."""
    *stack, width = weight.packed.shape
    if weight.packed.size not in BEYOND_BYTE_OFFSETS:
        return weight
    if width % 2 or weight.block[1] % 2:
        raise ValueError("a stack of 2 to 4 GiB of FP8 needs an even number of inputs, also in a block")
    pairs = lax.bitcast_convert_type(weight.packed.reshape(*stack, width // 2, 2), jnp.int16)
    return dataclasses.replace(weight, packed=pairs)
