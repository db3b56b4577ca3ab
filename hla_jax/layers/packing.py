"""Lays out a `[batch, tokens]` array as the flat run of sequences that layers take."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

import pallas_kernels as pk
from hla_jax.errors import PromptError, require_integer
from hla_jax.layers.cache_spec import CacheSpec
from sharding.collectives import padded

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
    ranks: int = 1
    """Each data-parallel rank has as many consecutive rows of the batch. Missing ones are zeros."""
    multiple: int = 1
    """Each rank's tokens are padded to a multiple of this, so that its devices can share them out."""

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        segment_ids: Any,
        max_segments: int | None,
        page_tokens: Callable[[int], int],
        dtype: DTypeLike,
        ranks: int = 1,
        multiple: int = 1,
    ) -> Self:
        """`page_tokens` rounds a number of tokens up to a size of page that the layers can use."""
        batch, tokens = shape[:2]
        each = -(-batch // ranks)
        if segment_ids is None:
            scratch, positions = (
                CacheSpec(each, each, page_tokens(tokens), dtype),
                np.tile(np.arange(tokens), (batch, 1)),
            )
            return cls(
                _joined([pk.Sequences.whole(each, tokens)] * ranks), scratch, positions, None, ranks, multiple
            )
        ids = integer_array("segment_ids", segment_ids)
        if ids.shape != (batch, tokens):
            raise PromptError(f"segment_ids must have the shape {[batch, tokens]}, not {list(ids.shape)}")
        xp = np if isinstance(ids, np.ndarray) else jnp
        ids = xp.pad(ids, [(0, -batch % ranks), (0, 0)])
        starts = xp.pad(ids[:, 1:] != ids[:, :-1], [(0, 0), (1, 0)], constant_values=True)
        by_rank, columns = starts.reshape(ranks, each, tokens), np.arange(tokens)
        count, page_size = (
            _sequence_count(by_rank, max_segments),
            page_tokens(min(tokens, _PACKED_PAGE_TOKENS)),
        )
        scratch = CacheSpec(count, each * tokens // page_size + count, page_size, dtype)
        return cls(
            _joined([_sequences(own, scratch) for own in by_rank]),
            scratch,
            columns - xp.maximum.accumulate(xp.where(starts[:batch], columns, 0), axis=1),
            None if xp is np else by_rank.sum(axis=(1, 2)).max() > count,
            ranks,
            multiple,
        )

    @property
    def used_rows(self) -> int:
        """The rows up to the batch's last token."""
        batch, tokens = self.positions.shape
        return self.first_row(batch - 1) + tokens

    def first_row(self, row: Any) -> Any:
        """Returns where a row of the batch starts in the flat run."""
        batch, tokens = self.positions.shape
        each = -(-batch // self.ranks)
        return row * tokens + row // each * (-(each * tokens) % self.multiple)

    def flatten(self, x: Shaped[Array, "batch tokens *row"]) -> Shaped[Array, "rows *row"]:
        by_rank = padded(x, self.ranks).reshape(self.ranks, -1, *x.shape[2:])
        return padded(by_rank, self.multiple, axis=1).reshape(-1, *x.shape[2:])

    def unflatten(self, rows: Float[Array, "rows width"]) -> Float[Array, "batch tokens width"]:
        """Drops the padding. Sequences that have overflowed would see each other, so they give NaN."""
        (batch, tokens), by_rank = self.positions.shape, rows.reshape(self.ranks, -1, rows.shape[1])
        out = by_rank[:, : -(-batch // self.ranks) * tokens].reshape(-1, tokens, rows.shape[1])[:batch]
        return out if self.overflows is None else jnp.where(self.overflows, jnp.nan, out)


def _sequences(starts: Bool[Any, "batch tokens"], scratch: CacheSpec) -> pk.Sequences:
    count, page_size = scratch.slots, scratch.page_size
    boundaries = jnp.flatnonzero(starts, size=count + 1, fill_value=starts.size).at[-1].set(starts.size)
    pages_each, each = -(-jnp.diff(boundaries) // page_size), jnp.arange(count)
    table = (jnp.cumsum(pages_each) - pages_each)[:, None] + jnp.arange(-(-starts.shape[1] // page_size))
    parts = boundaries, 0 * each, each, jnp.minimum(table, scratch.pages - 1)
    return pk.Sequences._make(part.astype(jnp.int32) for part in parts)


def _joined(by_rank: list[pk.Sequences]) -> pk.Sequences:
    return pk.Sequences._make(map(jnp.concatenate, zip(*by_rank, strict=True)))


def integer_array(name: str, values: Any) -> Int[Any, "batch tokens"]:
    """Checks an argument, and returns it as a NumPy array unless it is traced."""
    try:
        given = values if isinstance(values, jax.core.Tracer) else np.asarray(values)
    except ValueError:
        raise PromptError(f"{name} must be integers [batch, tokens], with rows of one length") from None
    if given.ndim != 2 or given.size == 0 or given.dtype.kind not in "iu":
        raise PromptError(f"{name} must be integers [batch, tokens], not {given.dtype} {list(given.shape)}")
    return given


def _sequence_count(starts: Bool[Any, "ranks rows tokens"], max_segments: int | None) -> int:
    """Returns how many sequences a rank has room for. By default a power of two, to compile less."""
    if max_segments is None:
        if not isinstance(starts, np.ndarray):
            raise PromptError("under jit, segment_ids needs max_segments: the most sequences in one row")
        return 1 << (int(starts.sum(axis=(1, 2)).max()) - 1).bit_length()
    require_integer("max_segments", max_segments, 1)
    if isinstance(starts, np.ndarray) and (most := starts.sum(axis=2).max()) > max_segments:
        raise PromptError(f"a row of segment_ids has {most} sequences, but max_segments is {max_segments}")
    return starts.shape[1] * int(max_segments)
