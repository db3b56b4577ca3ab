"""The layout of a packed batch: each sequence's rows, recurrent state slot and KV cache pages."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from pallas_kernels.errors import require_shape


class Sequences(NamedTuple):
    """A packed batch, in which sequence `s` has rows `boundaries[s]` to `boundaries[s + 1]`.

    Later rows are padding, which is never read, leaves every state as it was, and gives zeros.
    """

    boundaries: Int[Array, " sequences+1"]
    past: Int[Array, " sequences"]
    """Tokens already cached. At zero, whatever the sequence's slot holds is ignored."""
    slots: Int[Array, " sequences"]
    """Each sequence's index into the recurrent state."""
    page_table: Int[Array, "sequences pages"]
    """Each sequence's pages in order. Entries past its last token are never read."""

    @classmethod
    def whole(cls, count: int, length: int) -> Self:
        """Describes `count` new sequences of `length` tokens, each with one page of that size."""
        each = jnp.arange(count, dtype=jnp.int32)
        return cls(jnp.arange(count + 1, dtype=jnp.int32) * length, 0 * each, each, each[:, None])

    def checked(self, rows: int) -> Self:
        require_boundaries(self.boundaries, rows)
        checked = type(self)(*(jnp.asarray(part, jnp.int32) for part in self))
        require_shape("past", checked.past, (None,))
        count = len(checked.past)
        require_shape("boundaries", checked.boundaries, (count + 1,))
        require_shape("slots", checked.slots, (count,))
        require_shape("page_table", checked.page_table, (count, None))
        return checked

    def locate(self, rows: int) -> tuple[Int[Array, " rows"], Int[Array, " rows"]]:
        """Returns each row's sequence and position. The position is -1 for padding."""
        row = jnp.arange(rows)
        sequence = sequence_of_rows(self.boundaries, rows)
        position = self.past[sequence] + row - self.boundaries[sequence]
        return sequence, jnp.where(row < self.boundaries[-1], position, -1)

    def last_positions(self) -> Int[Array, " sequences"]:
        return self.past + jnp.diff(self.boundaries) - 1

    def load(self, pool: Shaped[Array, "slots *state"]) -> Shaped[Array, "sequences *state"]:
        """Returns each sequence's state from its slot, or zeros if it has no past."""
        return jnp.where((self.past > 0).reshape(-1, *[1] * (pool.ndim - 1)), pool[self.slots], 0)

    def save(
        self, pool: Shaped[Array, "slots *state"], states: Shaped[Array, "sequences *state"]
    ) -> Shaped[Array, "slots *state"]:
        """Stores the state of each sequence that has rows in this batch."""
        slots = jnp.where(jnp.diff(self.boundaries) > 0, self.slots, len(pool))
        return pool.at[slots].set(states, mode="drop")

    def windows(
        self, x: Shaped[Array, "rows *row"], history: Shaped[Array, "slots kept *row"]
    ) -> tuple[list[Shaped[Array, "rows *row"]], Shaped[Array, "slots kept *row"]]:
        """Returns `x` delayed by `kept`, ..., 1, 0 tokens, for a convolution, and the updated history."""
        count, kept = len(self.past), history.shape[1]
        both = jnp.concatenate([x, self.load(history).reshape(count * kept, *x.shape[1:])])

        def at(sequence: Array, row: Array) -> Array:
            offset = row - self.boundaries[sequence]
            return both[jnp.where(offset >= 0, row, len(x) + (sequence + 1) * kept + offset)]

        sequence, row = sequence_of_rows(self.boundaries, len(x)), jnp.arange(len(x))
        last = at(jnp.arange(count)[:, None], self.boundaries[1:, None] + jnp.arange(-kept, 0))
        return [*(at(sequence, row - back) for back in range(kept, 0, -1)), x], self.save(history, last)


def require_boundaries(boundaries: Any, rows: int) -> None:
    """Validates boundaries that are on the host. JAX arrays are skipped, since reading one would block."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(boundaries)):
        return
    edges = np.ravel(boundaries)
    if edges.size and (edges[0] != 0 or edges[-1] > rows or (edges[1:] < edges[:-1]).any()):
        raise ValueError(f"boundaries must rise from 0 to at most the {rows} rows, but they are {edges}")


def sequence_of_rows(boundaries: Int[Array, " sequences+1"], rows: int) -> Int[Array, " rows"]:
    """Returns each row's sequence. Padding belongs to the last one."""
    return jnp.sum(jnp.arange(rows)[:, None] >= boundaries[1:-1], axis=1)


def row_count(rows: Int[Array, ""] | int | None, x: Array) -> Int[Array, ""]:
    """Returns an operator's `rows` argument as an array. The default is all rows of `x`."""
    return jnp.asarray(len(x) if rows is None else rows, jnp.int32)
