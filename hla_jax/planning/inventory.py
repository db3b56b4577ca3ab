"""What each device of a mesh holds of a model, by the rules that loading follows, without any device."""

import dataclasses
import functools
import math
from collections import Counter
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from hla_jax.cache.pools import own_bytes, pool_dtype
from hla_jax.cache.size import CacheSize
from hla_jax.checkpoint.description import describe_model, describe_weights
from hla_jax.checkpoint.shards import DTYPES
from hla_jax.config import LayerConfig
from hla_jax.families.release import Release
from hla_jax.layers.model import Model, page_tokens
from hla_jax.layers.placement import held_weights, padding_unit, place, placings
from hla_jax.layers.weights import metadata, named_weights
from pallas_kernels.backends import CompileOnlyBackend, row_multiple
from sharding.degrees import Degrees
from sharding.mesh import DeviceMesh


def shapes_of(release: Release, backend: str, dtype: str) -> Model:
    """With each weight as a shape, of the type that the config announces."""
    model = describe_model(release, CompileOnlyBackend(backend), dtype)
    for path, weight, pieces in list(describe_weights(release, model)):
        name, shape, stored, _ = next(pieces).tensor
        # Any other float, and FP8 that cannot stay packed, is held as float32, which is the default.
        widens = (
            release.fp8 and path.startswith("layers.") and len(shape) == 2 and release.fp8.announces(name)
        )
        if stored == "BF16" and not widens:
            weight.set_value(jax.ShapeDtypeStruct(weight.get_value().shape, DTYPES["BF16"]))
    return model


class Share(NamedTuple):
    """A device's part of some weights."""

    bytes: int
    expert_bytes: int
    """Of them, the routed experts'."""
    values: int
    """Of the rest."""
    hidden_values: int
    """Of those, the ones in an MLP, which all of `tp` splits."""
    joined: int
    """Outputs that are computed in parts, and then gathered."""


class CacheShare(NamedTuple):
    """A device's part of a layer's cache."""

    page_bytes: int
    state_bytes: int


class Inventory:
    """Equal layers are of one kind, and are counted once."""

    def __init__(self, release: Release, backend: str, dtype: str, page_size: int) -> None:
        self.config, self.backend, self.dtype, self._page_size = release.config, backend, dtype, page_size
        self.model = model = shapes_of(release, backend, dtype)
        self.pool = pool_dtype(dtype, backend)
        self.example_of = examples_of_layers(model)
        self._parts = {index: held_weights(model.layers[index]) for index in set(self.example_of)} | {
            name: held_weights(getattr(model, name, None))
            for name in ("embedding", "output_port", "output_matrix", "vision")
        }
        self._unit = padding_unit(held for part in self._parts.values() for held in part)
        self._share = functools.cache(self._count_share)
        self._cache_share = functools.cache(self._count_cache_share)

    def kinds(self, layers: range) -> list[tuple[int, LayerConfig, int]]:
        """Among these layers: the first of each kind, its config, and how many there are."""
        counts = Counter(self.example_of[layers.start : layers.stop])
        return [(index, self.config.layers[index], count) for index, count in counts.items()]

    def share(self, part: int | str, degrees: Degrees) -> Share:
        return self._share(part, dataclasses.replace(degrees, pp=1))

    def cache_share(self, layer: int, degrees: Degrees) -> CacheShare:
        return self._cache_share(layer, dataclasses.replace(degrees, pp=1), self.page_tokens(degrees))

    def page_tokens(self, degrees: Degrees) -> int:
        return page_tokens(self.config, self._page_size, degrees if degrees.devices > 1 else None)

    def outer_bytes(self, degrees: Degrees, stage: int) -> int:
        """Of the weights outside the layers. A tied head is a copy, unless it is beside the embedding."""
        parts = ["vision", *["embedding"] * (stage == 0)]
        if stage == degrees.pp - 1:
            parts += ["output_port", *["output_matrix"] * (stage > 0 or not self.config.tied_head)]
        return sum(self.share(part, degrees).bytes for part in parts)

    def _count_share(self, part: int | str, degrees: Degrees) -> Share:
        size = experts = values = hidden = joined = 0
        stage = None if part == "vision" else degrees.stage
        for held in self._parts[part]:
            placed, axes = placings(held, stage, self._unit), metadata(held)["logical_axes"]
            counts = [math.prod(each.shape) // math.prod(each.parts) for each in placed]
            own = sum(
                n * each.variable.get_value().dtype.itemsize for n, each in zip(counts, placed, strict=True)
            )
            size += own
            if axes[0] == "experts":
                experts += own
            else:
                values, hidden = values + counts[0], hidden + counts[0] * ("mlp" in axes)
                joined += placed[0].shape[0] * (axes[0] == "joined")
        return Share(size, experts, values, hidden, joined)

    def _count_cache_share(self, layer: int, degrees: Degrees, page_size: int) -> CacheShare:
        stage: Any = AbstractMesh(tuple(degrees.stage.values()), tuple(degrees.stage))

        def held(slots: int, pages: int) -> int:
            size = CacheSize(slots, pages, page_size, self.pool, stage, row_multiple(self.backend))
            return own_bytes(self.model.layers[layer].mixer.describe_cache(size))

        return CacheShare(held(0, 1), held(1, 0))


def put_shapes_on(model: Model, mesh: DeviceMesh) -> Model:
    placed = place(model, mesh)
    for _, weight in named_weights(model):
        weight.set_value(placed[id(weight)])
    return model


def examples_of_layers(model: Model) -> list[int]:
    """For each layer, the first that has the same config and the same arrays."""
    first: dict[Any, int] = {}
    return [
        first.setdefault((config, tuple((x.shape, x.dtype) for x in jax.tree.leaves(layer))), index)
        for index, (config, layer) in enumerate(zip(model.config.layers, model.layers, strict=True))
    ]
