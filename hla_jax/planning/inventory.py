"""Counts the weights and cache on each device of a mesh, by the loader's rules, without any device."""

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.sharding import AbstractMesh

from hla_jax.cache.pools import draft_cache_size, pages_in_reach, pool_dtype, shard_bytes
from hla_jax.cache.size import CacheSize
from hla_jax.checkpoint.description import describe_draft, describe_model, describe_storage
from hla_jax.checkpoint.shards import DTYPES
from hla_jax.config import ModelConfig, MoeConfig
from hla_jax.engine.options import EngineConfig, pool_dtype_for
from hla_jax.engine.speculation.model_draft import ModelDraft
from hla_jax.engine.speculation.settings import Speculation
from hla_jax.families.release import DraftRelease, Release
from hla_jax.layers.cache_spec import page_axis
from hla_jax.layers.model import Model, page_tokens
from hla_jax.layers.placement import (
    draft_mesh_problem,
    mesh_problem,
    padding_unit,
    place,
    placements,
    weights_of,
)
from hla_jax.layers.weights import Weight, format_of, metadata, named_weights
from hla_jax.planning.drafts import Drafting
from hla_jax.planning.verifying import Replays, ReplayShare, tap_row_bytes
from pallas_kernels.backends import CompileOnlyBackend, row_multiple
from sharding.degrees import Degrees
from sharding.mesh import DeviceMesh
from sharding.rules import part_counts


def abstract_model(release: Release, backend: str, dtype: str) -> Model:
    """Builds a model whose weights are only shapes, of the dtypes that the config declares."""
    _set_declared_dtypes(release, model := describe_model(release, CompileOnlyBackend(backend), dtype))
    return model


def abstract_speculation(drafting: Drafting, target: ModelConfig) -> Speculation:
    """Checks a draft as `load` does. A draft model's weights are only shapes."""
    draft, tokens = drafting
    if isinstance(draft, DraftRelease):
        _set_declared_dtypes(draft, module := describe_draft(draft))
        draft = ModelDraft(module)
    return Speculation.of(draft, tokens, target)


def _set_declared_dtypes(release: Release, module: nnx.Module) -> None:
    for _, weight, pieces in list(describe_storage(release, module)):
        piece, scheme = next(pieces)
        # Any other float, and a quantised matrix that cannot stay packed, is held as float32: the default.
        if piece.tensor.dtype == "BF16" and not scheme:
            weight.set_value(jax.ShapeDtypeStruct(weight.get_value().shape, DTYPES["BF16"]))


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


class StageShare(NamedTuple):
    """What a device of a pipeline stage holds: its weights, and its part of one page and of one slot."""

    weight_bytes: int
    page_bytes: int
    state_bytes: int
    replay: ReplayShare = ReplayShare()
    is_last: bool = True


class Inventory:
    """Counts a model's weights and cache on each device. Equal layers are counted once."""

    def __init__(
        self,
        release: Release,
        backend: str,
        dtype: str,
        engine: EngineConfig,
        drafting: Drafting | None = None,
    ) -> None:
        self.config, self.backend, self.dtype, self.engine = release.config, backend, dtype, engine
        self.model = model = abstract_model(release, backend, dtype)
        self.pool = pool_dtype(dtype, backend)
        self.has_ragged_all_to_all = backend in ("gpu", "tpu")
        self.kind_of = _layer_kinds(model)
        self.layer_counts = Counter(self.kind_of)
        """The number of layers of each kind. A kind is the index of the model's first equal layer."""
        parts = {index: model.layers[index] for index in self.layer_counts} | {
            name: getattr(model, name, None)
            for name in ("embedding", "output_port", "output_matrix", "vision")
        }
        self.drafting = drafting
        self.speculation = abstract_speculation(drafting, self.config) if drafting else None
        self._draft = self.speculation.module if self.speculation else None
        self.tap_row_bytes = tap_row_bytes(self.config, self.speculation) if self.speculation else 0
        self._unit = padding_unit(held for part in parts.values() for held in weights_of(part))
        self._draft_unit, parts["draft"] = padding_unit(weights_of(self._draft)), self._draft
        self._weights: dict[Any, dict[Any, list[Weight]]] = {name: defaultdict(list) for name in parts}
        for name, part in parts.items():
            for held in weights_of(part):
                self._weights[name][metadata(held)["logical_axes"]].append(held)
        self._counted: dict[Any, Share] = {}
        # Meshes are checked against one layer of each kind, since a search asks about thousands.
        self._brief = dataclasses.replace(
            self.config, layers=tuple(self.config.layers[n] for n in self.layer_counts)
        )
        self.meshes = functools.cache(self._list_meshes)
        self._share = functools.cache(self._count_share)
        self._cache_share = functools.cache(self._count_cache_share)
        self._replay_share = functools.cache(self._count_replay_share)
        self.stage_contents = functools.cache(self._list_stage_contents)

    def share(self, part: int | str, degrees: Degrees) -> Share:
        # Only the experts are split beyond `tp`, and alike by all other axes.
        others = degrees.dp * degrees.sp * degrees.ep
        return self._share(part, Degrees(sp=others, tp=degrees.tp, attn_tp=degrees.attn_tp))

    def mesh_problem(self, degrees: Degrees) -> str:
        """Says why the model or its draft cannot run on such a mesh, or gives an empty string."""
        return mesh_problem(self.config, degrees) or self._draft_problem(degrees)

    def page_axis(self, degrees: Degrees) -> str:
        return page_axis(self._brief, degrees if degrees.devices > 1 else None)

    def page_tokens(self, degrees: Degrees) -> int:
        return page_tokens(self._brief, self.engine.page_size, degrees if degrees.devices > 1 else None)

    def cache_size(self, slots: int, pages: int, page_size: int) -> CacheSize:
        return CacheSize(slots, pages, page_size, pool_dtype_for(self.engine, self.dtype, self.backend))

    def stages(self, degrees: Degrees) -> Iterator[StageShare]:
        """Yields a device's share for each pipeline stage that differs from the others."""
        layout = self._cache_layout(degrees)
        for outer, layers in self.stage_contents(degrees.pp):
            is_last, replay = "output_port" in outer, ReplayShare()
            weights, page_bytes, state_bytes, *_ = (
                self.draft_share(degrees) if is_last else StageShare(0, 0, 0)
            )
            weights += sum(self.share(part, degrees).bytes for part in outer)
            for index, count in layers:
                cache = self._cache_share(index, *layout)
                weights += count * (self.share(index, degrees).bytes + self.copies_bytes(index, degrees))
                page_bytes += count * cache.page_bytes
                state_bytes += count * cache.state_bytes
                if self.speculation and cache.state_bytes:
                    replay = replay.plus(self._replay_share(index, *layout), count)
            yield StageShare(weights, page_bytes, state_bytes, replay, is_last)

    def draft_share(self, degrees: Degrees) -> StageShare:
        """Returns what a draft model adds to a device of the last stage, to which it brings the embedding."""
        if not self._draft:
            return StageShare(0, 0, 0)
        parts = "draft", *["embedding"] * (degrees.pp > 1 and not self.config.tied_head)
        weights = sum(self.share(part, degrees).bytes for part in parts)
        return StageShare(weights, *self._cache_share(None, *self._cache_layout(degrees)))

    def pages_in_reach(self, degrees: Degrees, pages: int) -> int:
        """Returns the most of a rank's `pages` with which the kernels can read every pool."""
        size = self._on_stage(degrees, 0, 1, self.page_tokens(degrees), self.page_axis(degrees))
        one_page = [self.model.layers[layer].mixer.describe_cache(size) for layer in self.layer_counts]
        return pages_in_reach(pages, one_page, self.backend)

    def sequence_bytes(self, tokens: int) -> tuple[int, int]:
        """Counts one sequence's KV cache, in whole pages of one device, and its recurrent state."""
        (whole,) = self.stages(Degrees())
        return -(-tokens // self.page_tokens(Degrees())) * whole.page_bytes, whole.state_bytes

    def copies_bytes(self, layer: int, degrees: Degrees) -> int:
        """Counts a device's spare places for copies of hot experts."""
        part, devices = self.config.layers[layer].feed_forward, degrees.parts("experts")
        if not (self.engine.redundant_experts and isinstance(part, MoeConfig) and devices > 1):
            return 0
        each = self.share(layer, degrees).expert_bytes // -(-part.experts // devices)
        return self.engine.redundant_experts * each

    def _list_meshes(self, devices: int) -> list[Degrees]:
        """Lists the valid meshes with ep=1, since `sp` does the same work as `ep`."""
        every = (
            each for each in Degrees.candidates(devices) if each.ep == 1 and each.pp <= len(self.kind_of)
        )
        valid = (each for each in every if not mesh_problem(self._brief, dataclasses.replace(each, pp=1)))
        return [each for each in valid if not self._draft_problem(each)]

    def _draft_problem(self, degrees: Degrees) -> str:
        release = self.drafting.release if self.drafting else None
        return draft_mesh_problem(release.config, degrees) if release else ""

    def _cache_layout(self, degrees: Degrees) -> tuple[Degrees, int, str]:
        """Returns all that a device's cache depends on: its rank's mesh, and a page's tokens and axis."""
        heads = degrees.attn_tp
        rank = Degrees(sp=degrees.rank_devices // heads, tp=heads, attn_tp=heads)
        return rank, self.page_tokens(degrees), self.page_axis(degrees)

    def _list_stage_contents(self, stages: int) -> list[tuple[tuple[str, ...], tuple[tuple[int, int], ...]]]:
        """Lists each distinct stage's parts outside the layers, and how many layers it has of each kind."""
        found = []
        for stage, layers in enumerate(Degrees(pp=stages).runs(len(self.config.layers))):
            outer = ["vision", *["embedding"] * (stage == 0)]
            if stage == stages - 1:  # a tied head is a copy, except on the embedding's stage
                outer += ["output_port", *["output_matrix"] * (stage > 0 or not self.config.tied_head)]
            found.append(
                (tuple(outer), tuple(sorted(Counter(self.kind_of[layers.start : layers.stop]).items())))
            )
        return list(dict.fromkeys(found))

    def _count_share(self, part: int | str, degrees: Degrees) -> Share:
        """Most meshes split a weight as some other does, so weights with the same axes are counted once."""
        stage, shares = None if part == "vision" else degrees.stage, [Share(0, 0, 0, 0, 0)]
        for axes, weights in self._weights[part].items():
            if (key := (part, axes, stage and part_counts(axes, stage))) not in self._counted:
                unit = self._draft_unit if part == "draft" else self._unit
                self._counted[key] = self._count_weights(weights, axes, stage, unit)
            shares.append(self._counted[key])
        return Share._make(map(sum, zip(*shares, strict=True)))

    def _count_weights(
        self, weights: list[Weight], axes: Any, stage: dict[str, int] | None, unit: int
    ) -> Share:
        size = experts = values = hidden = joined = 0
        for held in weights:
            placed = placements(held, stage, unit)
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

    def _count_cache_share(
        self, layer: int | None, degrees: Degrees, page_size: int, axis: str
    ) -> CacheShare:
        """The layer None stands for all of the draft's."""

        def held(slots: int, pages: int) -> int:
            size = self._on_stage(degrees, slots, pages, page_size, axis)
            if layer is not None:
                return shard_bytes(self.model.layers[layer].mixer.describe_cache(size))
            assert self._draft
            return shard_bytes(self._draft.describe_cache(draft_cache_size(self.model, size)))

        return CacheShare(held(0, 1), held(1, 0))

    def _count_replay_share(self, layer: int, degrees: Degrees, page_size: int, axis: str) -> ReplayShare:
        one_slot = self._on_stage(degrees, 1, 1, page_size, axis)
        return self._replays.share(layer, self.model.layers[layer].mixer.describe_cache(one_slot))

    @functools.cached_property
    def _replays(self) -> Replays:
        return Replays(self.model, self.cache_size(1, 1, self.page_tokens(Degrees())))

    def _on_stage(self, degrees: Degrees, slots: int, pages: int, page_size: int, axis: str) -> CacheSize:
        stage: Any = AbstractMesh(tuple(degrees.stage.values()), tuple(degrees.stage))
        size = self.cache_size(slots, pages, page_size)
        return dataclasses.replace(size, stage=stage, page_axis=axis, lanes=row_multiple(self.backend))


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
