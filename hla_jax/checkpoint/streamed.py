"""Weight streaming: layers' weights stay on the disk, and are read each time that they are needed."""

import collections
from collections.abc import Sequence
from typing import Any

import jax

from hla_jax.checkpoint.assembly import fill
from hla_jax.checkpoint.planning import PlannedWeight
from hla_jax.checkpoint.reading import aligned_empty
from hla_jax.checkpoint.regions import box_of, shape_of
from hla_jax.layers.model import Model
from hla_jax.layers.weights import metadata, named_weights


class StreamedWeights:
    def __init__(self, model: Model, plan: Sequence[PlannedWeight]) -> None:
        planned = {id(weight.variable): weight for weight in plan}
        self._layers = [[planned.pop(id(own)) for _, own in named_weights(layer)] for layer in model.layers]
        self.resident = list(planned.values())  # the embedding, the head and the vision tower
        self._by_expert: dict[int, dict[Any, list[Any]]] = {}

    @property
    def peak_buffers(self) -> list[jax.ShapeDtypeStruct]:
        """The peak bytes in memory: the largest layer, counting only three of its routed experts."""
        sizes = (
            sum(3 * each.size // each.variable.shape[0] if _is_routed(each) else each.size for each in layer)
            for layer in self._layers
        )
        return [jax.ShapeDtypeStruct((max(sizes),), "uint8")]

    def layer(self, index: int) -> list[jax.Array | None]:
        """Reads a layer's leaves, with None for the routed experts."""
        return [None if _is_routed(weight) else _read(weight) for weight in self._layers[index]]

    def expert(self, index: int, expert: int) -> list[jax.Array | None]:
        """Reads one expert as stacks of length 1, with None for the layer's other leaves."""
        return [
            _read(self._of_expert(weight, expert), expert) if _is_routed(weight) else None
            for weight in self._layers[index]
        ]

    def _of_expert(self, weight: PlannedWeight, expert: int) -> PlannedWeight:
        """Keeps only this expert's parts, so that `fill` does not scan hundreds of others."""
        if (key := id(weight.variable)) not in self._by_expert:
            self._by_expert[key] = parts = collections.defaultdict(list)
            for part in weight.parts:
                for number in box_of(part.piece.place, weight.variable.shape)[0]:
                    parts[number].append(part)
        return weight._replace(parts=self._by_expert[key][expert])


def _is_routed(weight: PlannedWeight) -> bool:
    return metadata(weight.variable)["logical_axes"][0] == "experts"


def _read(weight: PlannedWeight, *place: int) -> jax.Array:
    box = box_of(place, weight.variable.shape)
    fill(buffer := aligned_empty(shape_of(box), weight.dtype), box, weight)
    return jax.device_put(buffer)
