"""The jitted parts of a step. Layers' weights go in as flat leaves, which costs far less than `nnx.jit`."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx
from jaxtyping import Array

import pallas_kernels as pk
from hla_jax.layers import parts
from hla_jax.layers.layer import PHASES
from hla_jax.layers.site import Site
from hla_jax.layers.step import Flow
from hla_jax.layers.weights import named_weights

_SMALL_LAYER_BYTES, _MOST_LAYERS, _FEWEST_RUNS = 64 << 20, 8, 4


class Flat(NamedTuple):
    """How a module or a weight flattens. Values are looked up at each step, so new ones take effect."""

    structure: Any
    getters: list[Callable[[Any], nnx.Variable]]

    @classmethod
    def of(cls, module: Any) -> "Flat":
        paths = [path for path, _ in named_weights(module)]
        return cls(
            jax.tree.structure(module), [operator.attrgetter(p) if p else lambda own: own for p in paths]
        )

    def leaves(self, module: Any) -> list[Array]:
        return [get(module).get_raw_value() for get in self.getters]


class Phases(NamedTuple):
    """Consecutive phases of one layer."""

    layer: int
    phases: tuple[str, ...]


def layers_per_dispatch(layers: Sequence[Any]) -> int:
    """For one token, a small layer takes little longer than its dispatch.

    So a deep model of such layers takes several at once, if they repeat, and one program serves all.
    """
    if max(sum(x.nbytes for x in jax.tree.leaves(layer)) for layer in layers) > _SMALL_LAYER_BYTES:
        return 1
    kinds = list(map(jax.tree.structure, layers))
    counts = range(1, min(_MOST_LAYERS, len(kinds) // _FEWEST_RUNS) + 1)
    return max((n for n in counts if kinds == kinds[:n] * (len(kinds) // n)), default=1)


def cut_into_runs(layers: range, phases_per_run: int, tiered: Collection[int]) -> list[tuple[Phases, ...]]:
    """These layers' phases, in runs that each become one executable. The `tiered` also stop to fetch rows."""
    runs: list[list[tuple[int, str]]] = []
    for nth, (layer, phase) in enumerate(itertools.product(layers, PHASES)):
        if nth % phases_per_run == 0 or (layer in tiered and phase in PHASES[:2]):
            runs.append([])
        runs[-1].append((layer, phase))
    return [
        tuple(
            Phases(layer, tuple(phase for owner, phase in run if owner == layer))
            for layer in range(run[0][0], run[-1][0] + 1)
        )
        for run in runs
    ]


@functools.lru_cache(maxsize=256)
def run_of_phases(
    shape: tuple[tuple[Any, tuple[str, ...]], ...], site: Site, keep_all: bool
) -> Callable[..., tuple[Flow, list[Any]]]:
    """One executable for all runs with this `shape`: each layer's structure, and its phases.

    It consumes the stream and the caches, and returns only what it adds to the flow.
    """
    structures, phases = zip(*shape, strict=True)

    def run(
        carried: Flow,
        caches: Sequence[Any],
        flow: Flow,
        weights: Sequence[Sequence[Array]],
        first_layer: Array,
        sequences: pk.Sequences,
    ) -> tuple[Flow, list[Any]]:
        layers = list(map(jax.tree.unflatten, structures, weights))
        return parts.run(site, phases, keep_all, layers, caches, carried, flow, first_layer, sequences)

    return jax.jit(run, donate_argnums=(0, 1))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def begin(
    site: Site,
    port: Any,
    depth: int,
    table: Any,
    weights: Sequence[Array],
    ids: Array,
    sequences: pk.Sequences,
    features: parts.Features | None,
) -> tuple[Flow, pk.Sequences]:
    """Embeds the tokens. Passing `sequences` through puts them on the device once for all layers."""
    ends = jax.tree.unflatten(port, [None] * port.num_leaves)
    return parts.begin(
        site, ends, depth, jax.tree.unflatten(table, weights), ids, sequences, features
    ), sequences


@functools.partial(jax.jit, static_argnums=(0, 1))
def embedded(site: Site, port: Any, flow: Flow) -> Array:
    """The rows that a flow from `begin` started with."""
    ends = jax.tree.unflatten(port, [None] * port.num_leaves)

    def part(_: Any, caches: Any, flow: Flow, told: Any) -> tuple[Any, Flow, None]:
        return caches, {"rows": ends.by_token(flow["stream"])[:, 0]}, None

    return site.compute(part, (), flow, ())[1]["rows"]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def end(
    site: Site, port: Any, depth: int, weights: Sequence[Array], flow: Flow, sequences: pk.Sequences
) -> parts.Outcome:
    return parts.end(site, depth, jax.tree.unflatten(port, weights), flow, sequences)


@functools.partial(jax.jit, static_argnums=(0, 1))
def head(
    site: Site, matrix: Any, weights: Sequence[Array], hidden: Array, rows: Array, count: Array
) -> Array:
    return parts.head(site, jax.tree.unflatten(matrix, weights), hidden[rows], count)
