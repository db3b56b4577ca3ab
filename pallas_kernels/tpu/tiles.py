"""Groups of rows, cut into tiles. A TPU copies only aligned blocks, so XLA moves rows to and from them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Tiles of rows, each within one group. Their number is an upper bound, so the last ones are empty."""

    size: int
    group: Int[Array, " tiles"]
    offset: Int[Array, " tiles"]  # the index of each tile's first row within its group
    start: Int[Array, " tiles"]
    used: Int[Array, " tiles"]

    @classmethod
    def of(cls, starts: Int[Array, " groups"], lengths: Int[Array, " groups"], rows: int, size: int) -> Self:
        counts, max_groups = -(-lengths // size), min(rows, len(lengths))
        ends, tile = jnp.cumsum(counts), jnp.arange((rows - max_groups) // size + max_groups)
        group = jnp.minimum(jnp.sum(ends <= tile[:, None], axis=1), len(lengths) - 1)
        offset = (tile - ends[group] + counts[group]) * size
        return cls(size, group, offset, starts[group] + offset, jnp.clip(lengths[group] - offset, 0, size))

    def __len__(self) -> int:
        return len(self.group)

    @property
    def count(self) -> Int[Array, ""]:
        """The number of non-empty tiles, but at least 1, for use as a grid size."""
        return jnp.maximum(jnp.sum(self.used > 0), 1)

    @property
    def real(self) -> Bool[Array, "tiles size"]:
        return jnp.arange(self.size) < self.used[:, None]

    def window(self, first: Array, count: int) -> Self:
        """Returns `count` tiles from `first` on. Any past the last tile are empty."""
        fields = self.group, self.offset, self.start, self.used
        taken = (x.at[first + jnp.arange(count)].get(mode="fill", fill_value=0) for x in fields)
        return type(self)(self.size, *taken)

    def spread(self, x: Shaped[Array, "rows *row"]) -> Shaped[Array, "tiles size *row"]:
        """Gathers the rows of `x` into tiles, padded with zeros."""
        return x.at[self._rows(len(x))].get(mode="fill", fill_value=0)

    def collect(self, tiled: Shaped[Array, "tiles size *row"], into: Shaped[Array, "rows *row"]) -> Array:
        """Puts the tiles' rows back in `into`. It gathers, since a TPU scatters slowly."""
        flat = tiled.reshape(-1, *into.shape[1:])
        places = (
            jnp.full(len(into), -1).at[self._rows(len(into)).ravel()].set(jnp.arange(len(flat)), mode="drop")
        )
        covered = (places >= 0).reshape(-1, *[1] * (into.ndim - 1))
        return jnp.where(covered, flat[jnp.maximum(places, 0)].astype(into.dtype), into)

    def _rows(self, fill: int) -> Int[Array, "tiles size"]:
        return jnp.where(self.real, self.start[:, None] + jnp.arange(self.size), fill)


def over_sequences(
    boundaries: Int[Array, " sequences+1"],
    rows: int,
    size: int,
    body: Callable[[Tiles, Any], Any],
    carry: Any,
) -> Any:
    """Folds `body` over decoding sequences in tiles of one row, then over the rest in tiles of `size`."""
    starts, lengths = boundaries[:-1], jnp.diff(boundaries)
    if rows == 0:
        return carry
    if rows == 1 or size == 1 or len(lengths) == 1:
        return body(Tiles.of(starts, lengths, rows, 1 if rows == 1 else size), carry)
    decoding = Tiles.of(starts, jnp.where(lengths == 1, 1, 0), min(rows, len(lengths)), 1)
    for tiles in (decoding, Tiles.of(starts, jnp.where(lengths > 1, lengths, 0), rows, size)):
        carry = lax.cond(tiles.used[0] > 0, functools.partial(body, tiles), lambda same: same, carry)
    return carry


def rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple
