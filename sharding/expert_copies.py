"""Redundant experts, as in vLLM's expert parallel load balancer (EPLB).

Every expert stays on its home device. Each device also has spare places, which hold copies of other devices'
hot experts. A token has a ticket, and a copy takes the tokens whose tickets lie in its range.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from sharding import collectives
from sharding.rules import Axes

TICKETS = 1 << 16
_MEAN = 1 << 20  # loads are scaled to this mean for a device
_SLACK, _LEAST_GAIN = _MEAN // 50, _MEAN // 20  # no weights are moved for a smaller gain
# The fractions of irrational numbers, in 32 bits. Their multiples spread evenly.
_POSITION, _SEQUENCE, _EXPERT = (np.uint32(x % 1 * 2**32) for x in ((5**0.5 - 1) / 2, 2**0.5, 3**0.5))


class CopyTable(NamedTuple):
    """What the spare places of one layer hold. All arrays are `[devices, spares]`."""

    experts: Any
    """The expert of which a place has a copy, or -1."""
    first: Any
    stop: Any
    """The copy takes the tickets from `first` up to this one. The home device takes those that are left."""

    @classmethod
    def empty(cls, devices: int, spares: int) -> Self:
        return cls._make(np.full((devices, spares), value, np.int32) for value in (-1, 0, 0))

    def places(
        self, ids: Int[Array, "tokens picks"], positions: Array, sequences: Array, each: int
    ) -> Int[Array, "tokens picks"]:
        """Maps expert ids to places. A device has `each` of its own experts, and then its spare places.

        A token's ticket follows from its position, and from any number that tells its sequence from others.
        """
        spares = self.experts.shape[1]
        token = positions.astype(jnp.uint32) * _POSITION + sequences.astype(jnp.uint32) * _SEQUENCE
        tickets = ((token[:, None] + ids.astype(jnp.uint32) * _EXPERT) >> 16).astype(jnp.int32)[..., None]
        experts, first, stop = map(jnp.ravel, self)
        takes = (ids[..., None] == experts) & (first <= tickets) & (tickets < stop)
        device, spare = jnp.divmod(jnp.argmax(takes, axis=-1), spares)
        home = ids + ids // each * spares
        return jnp.where(takes.any(axis=-1), device * (each + spares) + each + spare, home).astype(ids.dtype)

    def by_expert(self, by_place: Int[np.ndarray, "devices places"]) -> Int[np.ndarray, " experts"]:
        """Adds the load of each copy to that of its expert."""
        each, is_copy = by_place.shape[1] - self.experts.shape[1], self.experts >= 0
        load = by_place[:, :each].flatten()
        np.add.at(load, self.experts[is_copy], by_place[:, each:][is_copy])
        return load

    def device_loads(self, load: Int[np.ndarray, " experts"]) -> Int[np.ndarray, " devices"]:
        """Predicts each device's load from each expert's."""
        taken, left = load[self.experts] * (self.stop - self.first) // TICKETS, load.copy()
        np.subtract.at(left, self.experts, taken)
        return left.reshape(len(taken), -1).sum(axis=1) + taken.sum(axis=1)

    def rebalanced(self, load: Int[np.ndarray, " experts"]) -> "CopyTable":
        """Places copies so that the fullest device has little more than the mean of this load.

        It computes in integers, so that all processes get the same table. Copies stay where they can.
        """
        if not (total := int(load.sum())):
            return self
        load = np.array([count * len(self.experts) * _MEAN // total for count in load.tolist()], np.int64)
        # Bisection, for the lowest limit on a device's load that the spare places can keep.
        best, low, high = self, _MEAN, int(self.device_loads(load).max()) - _LEAST_GAIN
        limit = _MEAN + _SLACK
        while high - low > _SLACK:
            if (table := self._within(load, limit)) is None:
                low = limit
            else:
                best, high = table, limit
            limit = (low + high) // 2
        return best

    def _within(self, load: np.ndarray, limit: int) -> "CopyTable | None":
        """Moves load off the fullest device until none has more than `limit`. None if the places run out."""
        devices, spares = self.experts.shape
        left = load.reshape(devices, -1).copy()
        totals, each = left.sum(axis=1), left.shape[1]
        table, is_free = CopyTable.empty(devices, spares), np.ones((devices, spares), bool)
        table.experts[:] = self.experts
        while totals[home := int(totals.argmax())] > limit:
            own = int(left[home].argmax())
            expert, wanted = home * each + own, min(left[home, own], totals[home] - limit)
            taken = np.clip((limit - totals) * is_free.any(axis=1), 0, wanted)
            if not taken.any():
                return None
            # The device that takes the most, and then the emptiest. One that has the copy counts double.
            has_it = (is_free & (table.experts == expert)).any(axis=1)
            target = int(np.lexsort((totals, -taken * np.where(has_it, 2, 1)))[0])
            held, moved = table.experts[target], taken[target]
            place = target, int(np.lexsort((held >= 0, held != expert, ~is_free[target]))[0])
            before = load[expert] - left[home, own]
            table.experts[place], is_free[place] = expert, False
            table.first[place] = before * TICKETS // load[expert]
            table.stop[place] = (before + moved) * TICKETS // load[expert]
            left[home, own] -= moved
            totals[[home, target]] += -moved, moved
        return table


def copy_experts(stacks: Any, spares: Any, experts: Int[Array, "devices spares"], axes: Axes) -> Any:
    """Copies experts from their home devices to spare places, inside `shard_map`. -1 leaves a place as it is.

    `stacks` and `spares` are trees of this device's arrays. One expert travels at a time, which bounds the
    memory. It goes as a sum with zeros, since the pairs of a `ppermute` would be compiled in.
    """
    device, wanted = collectives.index(axes), experts.ravel()
    order = jnp.argsort(wanted < 0)

    def copy_one(turn: Array, spares: Any) -> Any:
        target, spare = jnp.divmod(order[turn], experts.shape[1])

        def copied(stack: Array, held: Array) -> Array:
            home, own = jnp.divmod(wanted[order[turn]], len(stack))
            stack, own = lax.optimization_barrier((stack, own))  # or a CPU widens all of a BF16 stack
            bits = lax.bitcast_convert_type(stack, jnp.dtype(f"uint{8 * stack.dtype.itemsize}"))[own]
            new = lax.bitcast_convert_type(
                collectives.psum(jnp.where(home == device, bits, 0), axes), held.dtype
            )
            return held.at[spare].set(jnp.where(target == device, new, held[spare]))

        return jax.tree.map(copied, stacks, spares)

    return lax.fori_loop(0, jnp.sum(wanted >= 0), copy_one, spares)
