"""Runs an operator with recurrent state on a step that has drafted tokens, which may be rejected.

The certain rows advance the state in its slot. The drafted rows go on from a working copy, and only their
inputs are kept. Once the step is verified, the same operator replays the accepted ones into the slot.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

import pallas_kernels as pk
from pallas_kernels.history import windows
from pallas_kernels.lookup import put_slots, take_slots
from sharding.head_shard import HeadShard

_STATIC = {"static": True}


class RowSubset(NamedTuple):
    """Some rows of a step, packed as a batch of their own."""

    sequences: pk.Sequences
    rows: Int[Any, " rows"]
    """The row from which each is taken. Those of the padding are out of range."""

    def take(self, arrays: Any, backend: str) -> Any:
        return jax.tree.map(lambda x: take_slots(x, self.rows, backend=backend), arrays)


class DraftedRows(NamedTuple):
    certain: RowSubset
    """Prompts, and tokens that were sampled."""
    drafted: RowSubset
    places: Int[Any, " rows"]
    """Each row's place among the certain ones. That of another row is out of range."""


class StateOperator(NamedTuple):
    run: Callable[..., tuple[Any, Any]]
    """Takes `(inputs, weights, state, sequences)` and options, and returns `(outputs, state)`."""
    needed: Callable[[Any], Any] = lambda inputs: inputs
    """Leaves out the inputs that only the outputs depend on."""


def _gated_kda(
    inputs: pk.KdaInputs, weights: pk.KdaWeights, *arrays: Any, heads: HeadShard | None = None, **options: Any
) -> tuple[Array, pk.KdaState]:
    """On a mesh, the inputs and the state have only this device's `heads`, but the weights have more."""
    gate = inputs.v if inputs.gate is None else inputs.gate  # a replay's output is not used
    weights = heads.own_weights(weights) if heads else weights
    return pk.gated_kda(inputs._replace(gate=gate), weights, *arrays, **options)


GATED_KDA = StateOperator(_gated_kda, lambda inputs: inputs._replace(gate=None))
WINDOWS = StateOperator(
    lambda x, _, history, sequences, backend: windows(x, history, sequences, backend=backend)
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _LayerWeight:
    """Stands for a leaf of the layer among a program's results, where the array itself would be copied."""

    leaf: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Replay:
    """One call of an operator on the drafted rows. On a mesh, it has what one device gave the operator."""

    inputs: Any
    weights: Any
    operator: StateOperator = dataclasses.field(metadata=_STATIC)
    options: tuple[tuple[str, Any], ...] = dataclasses.field(metadata=_STATIC)
    structure: Any = dataclasses.field(metadata=_STATIC)
    """That of the operator's state."""
    leaves: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    """Which leaves of the layer's cache are that state."""

    def with_weights(self, of_layer: Sequence[Array]) -> "Replay":
        """Puts in the layer's arrays, once the program has returned."""
        weights = jax.tree.map(
            lambda x: of_layer[x.leaf] if isinstance(x, _LayerWeight) else x,
            self.weights,
            is_leaf=lambda x: isinstance(x, _LayerWeight),
        )
        return dataclasses.replace(self, weights=weights)

    def run(self, leaves: list[Array], accepted: RowSubset, backend: str) -> list[Array]:
        inputs, state = accepted.take(self.inputs, backend), jax.tree.unflatten(self.structure, leaves)
        arguments = inputs, self.weights, state, accepted.sequences
        return jax.tree.leaves(self.operator.run(*arguments, backend=backend, **dict(self.options))[1])


class DeferredState:
    """Takes the place of the operators with state while a step with drafts is traced."""

    def __init__(self, rows: DraftedRows, backend: str) -> None:
        self._rows, self._backend = rows, backend
        self._calls: list[tuple[Replay, list[Array]]] = []

    def run(self, operator: StateOperator, inputs: Any, weights: Any, state: Any, **options: Any) -> Any:
        """Returns the outputs of all rows, and the state after the certain ones."""
        (certain, drafted, places), backend = self._rows, self._backend

        def run(inputs: Any, state: Any, sequences: pk.Sequences) -> tuple[Any, Any]:
            return operator.run(inputs, weights, state, sequences, backend=backend, **options)

        def merged(first: Array, later: Array) -> Array:
            return put_slots(take_slots(first, places, backend=backend), drafted.rows, later, backend=backend)

        first, state = run(certain.take(inputs, backend), state, certain.sequences)
        slots, inputs = drafted.sequences.slots, drafted.take(inputs, backend)
        copy = jax.tree.map(lambda x: take_slots(x, slots, backend=backend), state)
        later, _ = run(inputs, copy, drafted.sequences._replace(slots=jnp.arange(len(slots))))
        leaves, structure = jax.tree.flatten(state)
        replay = Replay(operator.needed(inputs), weights, operator, tuple(options.items()), structure, ())
        self._calls.append((replay, leaves))
        return jax.tree.map(merged, first, later), state

    def take_replays(self, cache: Any, weights: Sequence[Array]) -> tuple[Replay, ...]:
        """Pops the calls of the layer that has these `weights`, and finds their state in its new `cache`."""
        own = {id(leaf): _LayerWeight(nth) for nth, leaf in enumerate(weights)}
        numbers = {id(leaf): nth for nth, leaf in enumerate(jax.tree.leaves(cache))}
        calls, self._calls = self._calls, []
        return tuple(
            dataclasses.replace(
                replay,
                weights=jax.tree.map(lambda x: own.get(id(x), x), replay.weights),
                leaves=tuple(numbers[id(leaf)] for leaf in state),
            )
            for replay, state in calls
            if all(id(leaf) in numbers for leaf in state)
        )
