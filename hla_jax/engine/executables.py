"""The jitted parts of a step. Weights go in as flat leaves, which costs far less than `nnx.jit`."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

import pallas_kernels as pk
from hla_jax.layers.layer import PHASES
from hla_jax.layers.model import Features, embed
from hla_jax.layers.step import Flow, Step, between_layers
from hla_jax.layers.weights import named_weights
from pallas_kernels.backends import LOOP_FREE

Function = TypeVar("Function", bound=Callable[..., Any])


def suited_to(backend: str, function: Function) -> Function:
    """Every executable's body goes through this, so that no layer has to know what its device lacks."""
    if backend != LOOP_FREE:
        return function
    from pallas_kernels.loop_free import rewritten

    return cast(Function, rewritten(function))


class Flat(NamedTuple):
    """How a module flattens. Weights are looked up at each step, so new ones take effect."""

    structure: Any
    getters: list[Callable[[nnx.Module], nnx.Variable]]

    @classmethod
    def of(cls, module: nnx.Module) -> "Flat":
        return cls(
            jax.tree.structure(module), [operator.attrgetter(path) for path, _ in named_weights(module)]
        )

    def leaves(self, module: nnx.Module) -> list[Array]:
        return [get(module).get_raw_value() for get in self.getters]


class Stretch(NamedTuple):
    """Consecutive phases of one layer."""

    layer: int
    phases: tuple[str, ...]


def cut_into_runs(layers: int, phases_per_run: int) -> list[tuple[Stretch, ...]]:
    """The model's phases, in runs that each become one executable."""
    order = [(layer, phase) for layer in range(layers) for phase in PHASES]
    runs = [order[start : start + phases_per_run] for start in range(0, len(order), phases_per_run)]
    return [
        tuple(
            Stretch(layer, tuple(phase for owner, phase in run if owner == layer))
            for layer in range(run[0][0], run[-1][0] + 1)
        )
        for run in runs
    ]


@functools.lru_cache(maxsize=256)
def run_of_phases(
    shape: tuple[tuple[Any, tuple[str, ...]], ...], backend: str, dtype: str, keep_all: bool
) -> Callable[..., tuple[Flow, list[Any]]]:
    """One executable for all runs with this `shape`: each layer's structure, and its phases.

    It consumes the stream and the caches, and returns only what it adds to the flow.
    """

    def run(
        carried: Flow,
        caches: Sequence[Any],
        flow: Flow,
        weights: Sequence[Sequence[Array]],
        first_layer: Array,
        sequences: pk.Sequences,
    ) -> tuple[Flow, list[Any]]:
        step, added, caches = Step(sequences, backend, dtype), carried, list(caches)
        for offset, (structure, phases) in enumerate(shape):
            layer = jax.tree.unflatten(structure, weights[offset])
            for phase in phases:
                new, caches[offset] = layer.run(
                    phase, flow | added, caches[offset], first_layer + offset, step
                )
                added = added | new
            if phases[-1] == PHASES[-1] and not keep_all:
                flow, added = {}, between_layers(added)
        return added, caches

    return jax.jit(suited_to(backend, run), donate_argnums=(0, 1))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def begin(
    port: Any,
    depth: int,
    backend: str,
    port_weights: Sequence[Array],
    table: Array,
    ids: Array,
    sequences: pk.Sequences,
    features: Features | None,
) -> tuple[Flow, pk.Sequences]:
    """Embeds the tokens. Passing `sequences` through puts them on the device once for all layers."""
    ends = jax.tree.unflatten(port, port_weights)
    return suited_to(backend, embed)(table, ends, ids, depth, features), sequences


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def end(
    port: Any,
    depth: int,
    backend: str,
    dtype: str,
    port_weights: Sequence[Array],
    stream: Array,
    sequences: pk.Sequences,
) -> Array:
    read = suited_to(backend, jax.tree.unflatten(port, port_weights).read)
    return read(stream, depth, Step(sequences, backend, dtype))


@functools.partial(jax.jit, static_argnums=0)
def head(backend: str, matrix: Array, hidden: Array, rows: Array, count: Array) -> Array:
    def logits() -> Array:
        return pk.matmul(hidden[rows], matrix, rows=count, dtype=jnp.float32, backend=backend)

    return suited_to(backend, logits)()
