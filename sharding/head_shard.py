"""A device's shard of the heads of recurrent state, and how activations get to it and back."""

import dataclasses

from jax import lax
from jaxtyping import Array, Shaped

from pallas_kernels import KdaWeights
from sharding import collectives
from sharding.rules import Axes


@dataclasses.dataclass(frozen=True)
class HeadShard:
    """The nth device along `axes` has the nth run of `groups` groups of heads, padded with zeros to divide.

    A group is a key head with the heads that share it. An array's axis of heads may count either.
    """

    groups: int
    axes: Axes

    def own(self, x: Array, axis: int) -> Array:
        """Takes this device's heads from an array that has them all."""
        return collectives.local_shard(self._padded(x, axis), self.axes, axis)

    def own_weights(self, weights: KdaWeights) -> KdaWeights:
        taps, log_rate, decay_bias, gain = weights
        return KdaWeights(self.own(taps, 1), self.own(log_rate, 0), self.own(decay_bias, 0), gain)

    def gathered(self, x: Array, axis: int) -> Array:
        """Reverses `own`."""
        return self._unpadded(collectives.all_gather(x, self.axes, axis), axis)

    def from_token_shards(self, x: Shaped[Array, "rows heads *row"]) -> Shaped[Array, "tokens own *row"]:
        """Turns all heads of this device's tokens into this device's heads of all tokens."""
        return collectives.all_to_all(self._padded(x, 1), self.axes, concat_axis=0, split_axis=1)

    def to_token_shards(self, x: Shaped[Array, "tokens own *row"]) -> Shaped[Array, "rows heads *row"]:
        """Reverses `from_token_shards`."""
        return self._unpadded(collectives.all_to_all(x, self.axes, concat_axis=1, split_axis=0), 1)

    def _padded(self, x: Array, axis: int) -> Array:
        return collectives.padded(x, x.shape[axis] // self.groups * collectives.size(self.axes), axis)

    def _unpadded(self, x: Array, axis: int) -> Array:
        padded_groups = self.groups + -self.groups % collectives.size(self.axes)
        return lax.slice_in_dim(x, 0, x.shape[axis] // padded_groups * self.groups, axis=axis)
