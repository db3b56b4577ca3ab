"""Lays out a `[batch, tokens]` array as the flat run of sequences that layers take."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

import pallas_kernels as pk
from hla_jax.errors import PromptError, require_integer
from hla_jax.layers.cache_spec import CacheSpec

_PACKED_PAGE_TOKENS = 64  # each packed sequence may leave one page nearly empty


@dataclasses.dataclass(frozen=True)
class PackedBatch:
    """The sequences of a call that keeps no cache, and the size of the scratch cache that they need."""

    sequences: pk.Sequences
    scratch: CacheSpec
    positions: Int[Any, "batch tokens"]
    """Each token's position in its own sequence."""
    overflows: Bool[Array, ""] | None = None
    """Whether traced `segment_ids` have more sequences than `max_segments` allows."""

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        segment_ids: Any,
        max_segments: int | None,
        page_tokens: Callable[[int], int],
        dtype: DTypeLike,
    ) -> Self:
        """`page_tokens` rounds a number of tokens up to a size of page that the layers can use."""
        batch, tokens = shape[:2]
        if segment_ids is None:
            scratch = CacheSpec(batch, batch, page_tokens(tokens), dtype)
            return cls(pk.Sequences.whole(batch, tokens), scratch, np.tile(np.arange(tokens), (batch, 1)))
        ids = integer_array("segment_ids", segment_ids)
        if ids.shape != (batch, tokens):
            raise PromptError(f"segment_ids must have the shape {[batch, tokens]}, not {list(ids.shape)}")
        xp = np if isinstance(ids, np.ndarray) else jnp
        starts = xp.pad(ids[:, 1:] != ids[:, :-1], [(0, 0), (1, 0)], constant_values=True)
        count, page_size = (
            _sequence_count(starts, max_segments),
            page_tokens(min(tokens, _PACKED_PAGE_TOKENS)),
        )
        boundaries = jnp.flatnonzero(starts, size=count + 1, fill_value=ids.size).at[-1].set(ids.size)
        pages_each, pages = -(-jnp.diff(boundaries) // page_size), ids.size // page_size + count
        table = (jnp.cumsum(pages_each) - pages_each)[:, None] + jnp.arange(-(-tokens // page_size))
        each = jnp.arange(count)
        parts = boundaries, 0 * each, each, jnp.minimum(table, pages - 1)
        sequences = pk.Sequences._make(part.astype(jnp.int32) for part in parts)
        columns = np.arange(tokens)
        return cls(
            sequences,
            CacheSpec(count, pages, page_size, dtype),
            columns - xp.maximum.accumulate(xp.where(starts, columns, 0), axis=1),
            None if xp is np else starts.sum() > count,
        )

    def unflatten(self, rows: Float[Array, "rows width"]) -> Float[Array, "batch tokens width"]:
        """Drops the padding. Sequences that have overflowed would see each other, so they give NaN."""
        out = rows[: self.positions.size].reshape(*self.positions.shape, -1)
        return out if self.overflows is None else jnp.where(self.overflows, jnp.nan, out)


def integer_array(name: str, values: Any) -> Int[Any, "batch tokens"]:
    """Checks an argument, and returns it as a NumPy array unless it is traced."""
    try:
        given = values if isinstance(values, jax.core.Tracer) else np.asarray(values)
    except ValueError:
        raise PromptError(f"{name} must be integers [batch, tokens], with rows of one length") from None
    if given.ndim != 2 or given.size == 0 or given.dtype.kind not in "iu":
        raise PromptError(f"{name} must be integers [batch, tokens], not {given.dtype} {list(given.shape)}")
    return given


def _sequence_count(starts: Bool[Any, "batch tokens"], max_segments: int | None) -> int:
    """Returns the number of sequences to make room for. By default a power of two, to compile less."""
    if max_segments is None:
        if not isinstance(starts, np.ndarray):
            raise PromptError("under jit, segment_ids needs max_segments: the most sequences in one row")
        return 1 << (int(starts.sum()) - 1).bit_length()
    require_integer("max_segments", max_segments, 1)
    if isinstance(starts, np.ndarray) and (most := starts.sum(axis=1).max()) > max_segments:
        raise PromptError(f"a row of segment_ids has {most} sequences, but max_segments is {max_segments}")
    return len(starts) * int(max_segments)
