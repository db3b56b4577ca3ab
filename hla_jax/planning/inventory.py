"""Counts the weights and cache on each device of a mesh, by the loader's rules, without any device."""

import dataclasses
import functools
import math
from collections import Counter
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh

from hla_jax.cache.pools import pool_dtype, shard_bytes
from hla_jax.cache.size import CacheSize
from hla_jax.checkpoint.description import describe_model, describe_storage
from hla_jax.checkpoint.shards import DTYPES
from hla_jax.families.release import Release
from hla_jax.layers.model import Model, page_tokens
from hla_jax.layers.placement import padding_unit, place, placements, weights_of
from hla_jax.layers.weights import format_of, metadata, named_weights
from pallas_kernels.backends import CompileOnlyBackend, row_multiple
from sharding.degrees import Degrees
from sharding.mesh import DeviceMesh


def abstract_model(release: Release, backend: str, dtype: str) -> Model:
    """Builds a model whose weights are only shapes, of the dtypes that the config declares."""
    model = describe_model(release, CompileOnlyBackend(backend), dtype)
    for _, weight, pieces in list(describe_storage(release, model)):
        piece, scheme = next(pieces)
        # Any other float, and a quantised matrix that cannot stay packed, is held as float32: the default.
        if piece.tensor.dtype == "BF16" and not scheme:
            weight.set_value(jax.ShapeDtypeStruct(weight.get_value().shape, DTYPES["BF16"]))
    return model


class Share(NamedTuple):
    """A device's part of some weights."""

    bytes: int
    expert_bytes: int  # the routed experts' part of `bytes`
    values: int  # parameters outside the routed experts
    hidden_values: int  # the part of `values` in MLPs, which all of `tp` splits
    joined: int  # outputs that are computed in shards and then all-gathered


class CacheShare(NamedTuple):
    """A device's part of a layer's cache."""

    page_bytes: int
    state_bytes: int


class Inventory:
    """Counts a model's weights and cache on each device. Equal layers are counted once."""

    def __init__(self, release: Release, backend: str, dtype: str, page_size: int) -> None:
        self.config, self.backend, self.dtype, self._page_size = release.config, backend, dtype, page_size
        self.model = model = abstract_model(release, backend, dtype)
        self.pool = pool_dtype(dtype, backend)
        self.kind_of = _layer_kinds(model)
        self._parts = {index: weights_of(model.layers[index]) for index in set(self.kind_of)} | {
            name: weights_of(getattr(model, name, None))
            for name in ("embedding", "output_port", "output_matrix", "vision")
        }
        self._unit = padding_unit(held for part in self._parts.values() for held in part)
        self._share = functools.cache(self._count_share)
        self._cache_share = functools.cache(self._count_cache_share)

    def kinds(self, layers: range) -> Counter[int]:
        """Counts `layers` by kind. A kind is the index of the model's first equal layer."""
        return Counter(self.kind_of[layers.start : layers.stop])

    def share(self, part: int | str, degrees: Degrees) -> Share:
        return self._share(part, dataclasses.replace(degrees, pp=1))

    def cache_share(self, layer: int, degrees: Degrees) -> CacheShare:
        return self._cache_share(layer, dataclasses.replace(degrees, pp=1), self.page_tokens(degrees))

    def page_tokens(self, degrees: Degrees) -> int:
        return page_tokens(self.config, self._page_size, degrees if degrees.devices > 1 else None)

    def outer_bytes(self, degrees: Degrees, stage: int) -> int:
        """Counts the bytes outside the layers. A tied head is a copy, except on the embedding's stage."""
        parts = ["vision", *["embedding"] * (stage == 0)]
        if stage == degrees.pp - 1:
            parts += ["output_port", *["output_matrix"] * (stage > 0 or not self.config.tied_head)]
        return sum(self.share(part, degrees).bytes for part in parts)

    def _count_share(self, part: int | str, degrees: Degrees) -> Share:
        size = experts = values = hidden = joined = 0
        stage = None if part == "vision" else degrees.stage
        for held in self._parts[part]:
            placed, axes = placements(held, stage, self._unit), metadata(held)["logical_axes"]
            counts = [math.prod(each.shape) // math.prod(each.parts) for each in placed]
            own = sum(n * x.variable.get_value().dtype.itemsize for n, x in zip(counts, placed, strict=True))
            size += own
            if axes[0] == "experts":
                experts += own
            else:
                count = counts[0] * math.prod(format_of(held).shape) // placed[0].variable.get_value().size
                values, hidden = values + count, hidden + count * ("mlp" in axes)
                joined += placed[0].shape[0] * (axes[0] == "joined")
        return Share(size, experts, values, hidden, joined)

    def _count_cache_share(self, layer: int, degrees: Degrees, page_size: int) -> CacheShare:
        stage: Any = AbstractMesh(tuple(degrees.stage.values()), tuple(degrees.stage))

        def held(slots: int, pages: int) -> int:
            size = CacheSize(slots, pages, page_size, self.pool, stage, row_multiple(self.backend))
            return shard_bytes(self.model.layers[layer].mixer.describe_cache(size))

        return CacheShare(held(0, 1), held(1, 0))


def shard_abstract_model(model: Model, mesh: DeviceMesh) -> Model:
    placed = place(model, mesh)
    for _, weight in named_weights(model):
        weight.set_value(placed[id(weight)])
    return model


def _layer_kinds(model: Model) -> list[int]:
    """Maps each layer to the first with the same config and array shapes."""
    first: dict[Any, int] = {}
    return [
        first.setdefault((config, tuple((x.shape, x.dtype) for x in jax.tree.leaves(layer))), index)
        for index, (config, layer) in enumerate(zip(model.config.layers, model.layers, strict=True))
    ]
