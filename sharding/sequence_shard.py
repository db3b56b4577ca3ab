"""A device's shard of a step's tokens, and how it loads and saves the recurrent state of sequences."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, Shaped

import pallas_kernels as pk
from sharding import collectives
from sharding.rules import Axes


@dataclasses.dataclass(frozen=True)
class SequenceShard:
    """The nth device along `axes` has a step's nth block of `rows` tokens. With no axes, each has them all.

    The states that its methods take are the same on all those devices.
    """

    step: pk.Sequences
    rows: int
    axes: Axes

    @property
    def start(self) -> Array:
        return collectives.index(self.axes) * self.rows

    @property
    def is_whole(self) -> bool:
        return collectives.size(self.axes) == 1

    @property
    def splits_one_sequence(self) -> bool:
        return not self.is_whole and len(self.step.past) == 1

    @property
    def boundaries(self) -> Int[Array, " sequences+1"]:
        return jnp.clip(self.step.boundaries - self.start, 0, self.rows)

    @property
    def sequences(self) -> pk.Sequences:
        """The shard's sequences, treating the rows before it as an earlier step."""
        if self.is_whole:
            return self.step
        return self.step._replace(boundaries=self.boundaries, past=self.step.past + self._rows_before)

    def crossing(self, row: Array) -> Bool[Array, " sequences"]:
        """Marks the sequence, if any, that has both this row of the step and the previous one."""
        return (self.step.boundaries[:-1] < row) & (row < self.step.boundaries[1:])

    def load(self, pool: Shaped[Array, "slots *state"]) -> Shaped[Array, "sequences *state"]:
        """Reads each sequence's state from before the step."""
        return self.step.load(pool)

    def save(
        self, pool: Shaped[Array, "slots *state"], states: Shaped[Array, "sequences *state"]
    ) -> Shaped[Array, "slots *state"]:
        return self.step.save(pool, self.from_last_rows(states))

    def from_last_rows(self, states: Shaped[Array, "sequences *state"]) -> Shaped[Array, "sequences *state"]:
        """Broadcasts each state from the device with its sequence's last row. Empty sequences get zeros."""
        ends, has_rows = self.step.boundaries[1:], jnp.diff(self.step.boundaries) > 0

        def one(sequence: tuple[Array, Array, Array]) -> Array:
            state, is_own, is_sent = sequence
            own = jnp.where(is_own, state, 0)
            return lax.cond(is_sent, lambda: collectives.psum(own, self.axes), lambda: own)

        return lax.map(one, (states, (self.start < ends) & (ends <= self.start + self.rows), has_rows))

    def windows(
        self, x: Shaped[Array, "rows *row"], history: Shaped[Array, "slots kept *row"]
    ) -> tuple[list[Shaped[Array, "rows *row"]], Shaped[Array, "slots kept *row"]]:
        """Sharded `Sequences.windows`. The rows before the shard, its halo, come from earlier devices."""
        count, kept = len(self.step.past), history.shape[1]
        if self.is_whole or not kept:
            return self.sequences.windows(x, history)
        distances = range(-(-kept // self.rows), 0, -1)
        halo = jnp.concatenate([collectives.from_earlier(x[-kept:], self.axes, far) for far in distances])
        each, place = jnp.arange(count), self._rows_before[:, None] + jnp.arange(kept)
        before_step = self.load(history)[each[:, None], jnp.minimum(place, kept - 1)]
        in_history = (place < kept).reshape(count, kept, *[1] * (x.ndim - 1))
        before = jnp.where(in_history, before_step, halo[-kept:])
        continued = self.sequences._replace(past=jnp.ones_like(each), slots=each)
        windows, after = continued.windows(x, before)
        return windows, self.save(history, after)

    @property
    def _rows_before(self) -> Int[Array, " sequences"]:
        return jnp.clip(self.start - self.step.boundaries[:-1], 0, jnp.diff(self.step.boundaries))
