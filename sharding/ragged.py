"""An all-to-all of any numbers of rows through a buffer of a fixed size, by `lax.ragged_all_to_all`."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Int, Shaped

from sharding.rules import Axes

_PLATFORMS = "gpu", "cuda", "rocm", "tpu"


def has_ragged_all_to_all(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform in _PLATFORMS


class _Slices(NamedTuple):
    """One slice of rows for each other device."""

    sizes: Int[Array, " devices"]
    at_sender: Int[Array, " devices"]
    at_receiver: Int[Array, " devices"]


class RaggedRound(NamedTuple):
    """What one device sends and receives in a round.

    A sender's rows are sorted by receiver. The rows for a receiver form a queue, in the order of their
    senders, and each round takes a buffer's worth from it.
    """

    outgoing: _Slices
    incoming: _Slices

    @classmethod
    def of(cls, counts: Int[Array, "senders receivers"], number: Any, size: int, device: Any) -> Self:
        """Works out round `number` for `device`, with buffers of `size` rows, from all devices' `counts`."""
        stops = jnp.cumsum(counts, axis=0) - number * size  # in the queue, from the start of this round
        starts = stops - counts
        first, last = jnp.clip(starts, 0, size), jnp.clip(stops, 0, size)
        at_sender = jnp.cumsum(counts, axis=1) - counts + jnp.clip(-starts, 0, counts)
        tables = [table.astype(jnp.int32) for table in (last - first, at_sender, first)]
        return cls(_Slices._make(x[device] for x in tables), _Slices._make(x[:, device] for x in tables))

    @property
    def received(self) -> Int[Array, ""]:
        """The rows that arrive in this round. They fill the buffer from its start."""
        return self.incoming.sizes.sum()

    def send(self, rows: Shaped[Array, "rows width"], size: int, axes: Axes) -> Shaped[Array, "size width"]:
        """Returns this device's buffer, with zeros after the rows that have arrived."""
        out = self.outgoing
        return _into_zeros(rows, size, axes, out.at_sender, out.sizes, out.at_receiver, self.incoming.sizes)

    def send_back(
        self, buffer: Shaped[Array, "size width"], rows: int, axes: Axes
    ) -> Shaped[Array, "rows width"]:
        """Reverses `send`. The rows of other rounds are zero."""
        back = self.incoming
        return _into_zeros(
            buffer, rows, axes, back.at_receiver, back.sizes, back.at_sender, self.outgoing.sizes
        )


def _into_zeros(x: Array, rows: int, axes: Axes, *slices: Array) -> Array:
    return lax.ragged_all_to_all(x, jnp.zeros((rows, x.shape[1]), x.dtype), *slices, axis_name=axes)
