"""The whole model."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.config import ModelConfig
from hla_jax.errors import ConfigError, PromptError
from hla_jax.layers import parts
from hla_jax.layers.cache_size import CacheSize
from hla_jax.layers.layer import PHASES, Layer
from hla_jax.layers.residuals import output_port
from hla_jax.layers.site import Site
from hla_jax.layers.step import Flow
from hla_jax.layers.vision import Tower
from hla_jax.layers.weights import spec_of, weight
from pallas_kernels.backends import row_multiple
from sharding.degrees import Degrees
from sharding.mesh import DeviceMesh


class Model(nnx.Module):
    """A new one holds descriptions of its weights, and no arrays, so any size can be built."""

    def __init__(self, config: ModelConfig, backend: str = "auto", dtype: DTypeLike = "float32") -> None:
        self.config, self.backend, self.dtype = config, backend, jnp.dtype(dtype).name
        self.mesh: DeviceMesh | None = None
        table = (config.vocab_size, "vocab"), (config.width, "embed")
        self.embedding = weight(*table)
        self.layers = nnx.List(Layer(layer, config) for layer in config.layers)
        self.output_port = output_port(config)
        if not config.tied_head:
            self.head = weight(*table)
        if config.vision:
            self.vision = Tower(config.vision, config.width)

    @property
    def output_matrix(self) -> nnx.Param:
        return self.embedding if self.config.tied_head else self.head

    @property
    def stages(self) -> list[int]:
        """Each layer's place in the pipeline."""
        runs = self.mesh.degrees.runs(len(self.layers)) if self.mesh else [self.layers]
        return [stage for stage, run in enumerate(runs) for _ in run]

    def sites(self, split: bool) -> list[Site]:
        """One for each stage."""
        if not self.mesh:
            return [Site(self.backend, self.dtype)]
        return [
            Site(self.backend, self.dtype, self.mesh, stage, split) for stage in range(self.mesh.degrees.pp)
        ]

    def page_tokens(self, on_each_device: int) -> int:
        return page_tokens(self.config, on_each_device, self.mesh.degrees if self.mesh else None)

    def describe_cache(self, size: CacheSize) -> list[Any]:
        """For each layer, the shapes of all that it keeps about sequences."""
        sizes = [
            dataclasses.replace(size, stage=site.devices, lanes=row_multiple(self.backend))
            for site in self.sites(split=False)
        ]
        return [
            layer.mixer.describe_cache(sizes[stage])
            for layer, stage in zip(self.layers, self.stages, strict=True)
        ]

    def __call__(self, ids: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens vocab"]:
        """Logits of text, without a cache. Under `jit`, an id out of range gives NaN instead of an error."""
        if isinstance(self.layers[0].mixer_port.gain.get_value(), jax.ShapeDtypeStruct):
            raise ConfigError("this model's layers are not in memory; with stream=True, use llm.logits")
        ids = self._checked(ids)
        (batch, tokens), depth, sites = ids.shape, self.config.depth, self.sites(split=True)
        sequences, site = pk.Sequences.whole(batch, tokens), sites[0]
        rows = jnp.pad(ids.ravel(), (0, -ids.size % (self.mesh.parts("experts") if self.mesh else 1)))
        size = CacheSize(batch, batch, self.page_tokens(site.own_rows(tokens - 1) + 1), self.dtype)
        ends = jax.tree.map(lambda _: None, self.output_port)
        flow = _begin(site, ends, depth, self.embedding, rows, sequences)
        for index, (layer, stage) in enumerate(
            zip(self.layers, self.stages, strict=True), self.config.first_layer
        ):
            flow, site = sites[stage].take_over(flow, site), sites[stage]
            flow = _without_cache(site, size, layer, flow, index, sequences)
        hidden, matrix = _end(site, depth, self.output_port, flow, sequences).hidden, self.output_matrix
        if self.mesh and self.config.tied_head:
            matrix = site.take_over(matrix, sites[0], spec_of(matrix))
        logits = _head(dataclasses.replace(site, split=False), matrix, hidden, np.int32(ids.size))
        return logits[: ids.size].reshape(batch, tokens, -1)

    def _checked(self, ids: Array) -> Array:
        try:
            given = ids if isinstance(ids, jax.core.Tracer) else np.asarray(ids)
        except ValueError:
            raise PromptError("ids must be integers [batch, tokens], with rows of one length") from None
        if given.ndim != 2 or given.size == 0 or given.dtype.kind not in "iu":
            raise PromptError(f"ids must be integers [batch, tokens], not {given.dtype} {list(given.shape)}")
        size = self.config.vocab_size
        if isinstance(given, np.ndarray) and (outside := given[(given < 0) | (given >= size)]).size:
            raise PromptError(f"token id {outside[0]} is outside the vocabulary of {size}")
        return jnp.asarray(given, jnp.int32)


def page_tokens(config: ModelConfig, on_each_device: int, mesh: Degrees | None) -> int:
    """Those of a page, which has whole blocks. On a mesh, each device has an equal share of all its rows."""
    groups = [each.blocks.tokens for each in config.indexers if each.blocks]
    groups += [each.pool.tokens for each in config.indexers if each.pool and mesh]
    return (on_each_device + -on_each_device % math.lcm(*groups)) * (mesh.parts("tokens") if mesh else 1)


_begin = jax.jit(parts.begin, static_argnums=(0, 2))
_end = jax.jit(parts.end, static_argnums=(0, 1))
_head = jax.jit(parts.head, static_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _without_cache(
    site: Site, size: CacheSize, layer: Layer, flow: Flow, index: int, sequences: pk.Sequences
) -> Flow:
    cache = jax.tree.map(jnp.zeros_like, layer.mixer.describe_cache(size))
    return parts.run(site, [PHASES], False, [layer], [cache], flow, {}, index, sequences)[0]
