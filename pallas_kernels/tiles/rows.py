"""Cuts groups of rows into tiles, one for each program of a grid. No tile has rows of two groups."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from pallas_kernels.tiles.access import Index, Ref, Span


class RowTiles(NamedTuple):
    """Each tile's rows. The grid is fixed, so the last tiles are empty. In a kernel, fields are refs."""

    group: Int[Array, " tiles"]
    start: Int[Array, " tiles"]
    used: Int[Array, " tiles"]  # rows to compute
    owned: Int[Array, " tiles"]  # rows to store: the used ones, or padding that must become zeros

    @classmethod
    def of_groups(cls, boundaries: Int[Array, " groups+1"], rows: int, size: int) -> "RowTiles":
        groups = len(boundaries) - 1
        edges = jnp.append(boundaries, rows)  # padding is one more group
        counts = -(-jnp.diff(edges) // size)
        ends, tile = jnp.cumsum(counts), jnp.arange(min(rows, -(-rows // size) + groups))
        group = jnp.minimum(jnp.sum(ends <= tile[:, None], axis=1), groups)
        start = jnp.minimum(edges[group] + (tile - ends[group] + counts[group]) * size, rows)
        owned = jnp.clip(edges[group + 1] - start, 0, size)
        return cls(jnp.minimum(group, groups - 1), start, jnp.where(group < groups, owned, 0), owned)

    @classmethod
    def of_first(cls, used: Int[Array, ""], rows: int, size: int) -> "RowTiles":
        """Tiles a single group, which has the first `used` rows."""
        start = jnp.arange(0, rows, size, dtype=jnp.int32)
        owned = jnp.minimum(rows - start, size)
        return cls(0 * start, start, jnp.clip(used - start, 0, owned), owned)

    def spans(self: Ref, tile: Index, size: int) -> tuple[Span, Span]:
        """Returns a tile's used and owned rows, inside a kernel."""
        start = self.start[tile]
        return Span(start, size, self.used[tile]), Span(start, size, self.owned[tile])
