"""The engine's own executables, traced from shapes alone."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.stages import Traced

import pallas_kernels as pk
from hla_jax.engine import executables
from hla_jax.engine.executables import Flat
from hla_jax.layers.cache_size import CacheSize
from hla_jax.layers.layer import PHASES
from hla_jax.layers.model import Model
from hla_jax.layers.placement import place
from hla_jax.layers.site import Site
from hla_jax.layers.step import Flow
from hla_jax.layers.weights import named_weights
from sharding.mesh import DeviceMesh


def put_shapes_on(model: Model, mesh: DeviceMesh) -> Model:
    placed = place(model, mesh)
    for _, weight in named_weights(model):
        weight.set_value(placed[id(weight)])
    return model


class Programs:
    """Those of a step of so many tokens and sequences, each of which can reach `context`."""

    def __init__(
        self, model: Model, size: CacheSize, tokens: int, sequences: int, context: int, split: bool
    ) -> None:
        self.model, self.sites, self.caches = model, model.sites(split), model.describe_cache(size)
        pages = min(size.pages, -(-context // size.page_size))
        self._tokens, self._fields = (
            tokens,
            [(sequences + 1,), (sequences,), (sequences,), (sequences, pages)],
        )
        self._port, self._depth = Flat.of(model.output_port), model.config.depth

    def embedding(self) -> Traced:
        site, table = self.sites[0], Flat.of(self.model.embedding)
        arrays = table.leaves(self.model.embedding), _ints(site, self._tokens), self.sequences(site), None
        return executables.begin.trace(site, self._port.structure, self._depth, table.structure, *arrays)

    def layer(self, index: int) -> Traced:
        site, layer = self.sites[self.model.stages[index]], self.model.layers[index]
        run: Any = executables.run_of_phases((((flat := Flat.of(layer)).structure, PHASES),), site, False)
        return run.trace(
            self.flow(site), [self.caches[index]], {}, [flat.leaves(layer)], _ints(site), self.sequences(site)
        )

    def end(self) -> Traced:
        site = self.sites[-1]
        arrays = self._port.leaves(self.model.output_port), self.flow(site), self.sequences(site)
        return executables.end.trace(site, self._port.structure, self._depth, *arrays)

    def head(self, rows: int = 1) -> Traced:
        site, matrix = self.model.sites(split=False)[-1], Flat.of(self.model.output_matrix)
        # A tied head is copied to the last stage.
        weights = [
            _shape(site, leaf.shape, leaf.dtype, getattr(leaf.sharding, "spec", None))
            for leaf in matrix.leaves(self.model.output_matrix)
        ]
        hidden = _shape(site, (self._tokens, self.model.config.width), self.model.dtype)
        return executables.head.trace(site, matrix.structure, weights, hidden, _ints(site, rows), _ints(site))

    def flow(self, site: Site) -> Flow:
        own = PartitionSpec(site.devices.axis_names) if site.devices else None
        return jax.tree.map(lambda out: _shape(site, out.shape, out.dtype, own), self.embedding().out_info[0])

    def sequences(self, site: Site) -> pk.Sequences:
        return pk.Sequences._make(_ints(site, *shape) for shape in self._fields)


def _shape(site: Site, shape: tuple[int, ...], dtype: Any, spec: PartitionSpec | None = None) -> Any:
    sharding = NamedSharding(site.devices, spec or PartitionSpec()) if site.devices else None
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def _ints(site: Site, *shape: int) -> Any:
    return _shape(site, shape, jnp.int32)
