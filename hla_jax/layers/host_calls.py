"""Lets the host compute a value in the middle of a traced function, by cutting its jaxpr there.

The pieces are ordinary jitted programs, so they run on any backend and mesh, and dispatch stays asynchronous.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend import core
from jax.sharding import PartitionSpec
from jaxtyping import Array

from hla_jax.layers.stage import PER_DEVICE, StageContext

_host_call_p = core.Primitive("host_call")
_host_call_p.multiple_results = True
_host_call_p.def_abstract_eval(lambda *arrays, request, results, spec: results)


def host_call(
    request: Hashable, results: Sequence[Any], *arrays: Array, spec: PartitionSpec = PER_DEVICE
) -> list[Array]:
    """Stands for the host's answer to `request`: arrays like `results`. It must not be in a `jit` or a loop.

    On a mesh, `spec` says how the host sees the arrays, and how it lays out the results.
    """
    shapes = tuple(ShapedArray(x.shape, x.dtype) for x in results)
    # Copies, since another part of the program may have the same arrays in another layout.
    answer = _host_call_p.bind(*map(jnp.copy, arrays), request=request, results=shapes, spec=spec)
    return list(map(jnp.copy, answer))


class _Piece(NamedTuple):
    run: Callable[..., Sequence[Array]]
    inputs: list[core.Var]
    outputs: list[core.Var]
    call: core.JaxprEqn | None  # the host call that follows this piece


class CutProgram:
    """Runs `stage.shard_map(function, *specs)` on one argument of these shapes, cut at each `host_call`."""

    def __init__(
        self,
        stage: StageContext,
        function: Callable[[Any], Any],
        specs: Any,
        argument: Any,
        donated: Any | None,
        transform: Callable[[Any], Any] = lambda piece: piece,
    ) -> None:
        """`donated` is a prefix of `argument`, with True for the arrays that a call may consume.

        With None it consumes nothing, and can be differentiated. `transform` is applied to each piece.
        """

        def trace(local_argument: Any) -> None:
            self._closed, self._results = jax.make_jaxpr(function, return_shape=True)(local_argument)

        (in_specs,), out_specs = specs
        jax.eval_shape(stage.shard_map(trace, (in_specs,), None), argument)
        jaxpr, self._stage, self._transform = self._closed.jaxpr, stage, transform
        self._specs = dict(zip(jaxpr.invars, _per_leaf(in_specs, argument), strict=True))
        self._specs |= zip(jaxpr.outvars, _per_leaf(out_specs, self._results), strict=True)
        donatable = zip(jaxpr.invars, _per_leaf(donated or False, argument), strict=True)
        self._borrowed, self._donates = {var for var, free in donatable if not free}, donated is not None
        cuts = [at for at, equation in enumerate(jaxpr.eqns) if equation.primitive is _host_call_p]
        for call in map(jaxpr.eqns.__getitem__, cuts):
            self._specs |= dict.fromkeys(_variables([*call.invars, *call.outvars]), call.params["spec"])
            self._borrowed.update(call.outvars)  # the host may still have them

        # From the end, so that each piece knows which values are still needed after it.
        needed, self._pieces = _variables(jaxpr.outvars), list[_Piece]()
        for start, stop in reversed(list(zip([-1, *cuts], [*cuts, len(jaxpr.eqns)], strict=True))):
            call = jaxpr.eqns[stop] if stop < len(jaxpr.eqns) else None
            needed |= _variables(call.invars if call else ())
            self._pieces.insert(0, self._piece(jaxpr.eqns[start + 1 : stop], needed, call))
            needed |= _variables(self._pieces[0].inputs)

    def __call__(self, argument: Any, answer: Callable[..., Any]) -> Any:
        """`answer(request, *arrays)` gives the results of each host call."""
        values = dict(zip(self._closed.jaxpr.invars, jax.tree.leaves(argument), strict=True))
        for run, inputs, outputs, call in self._pieces:
            values.update(zip(outputs, run(*map(values.get, inputs)), strict=True))
            if call:
                answers = answer(call.params["request"], *map(values.get, call.invars))
                values.update(zip(call.outvars, answers, strict=True))
        results = map(values.get, self._closed.jaxpr.outvars)
        return jax.tree.unflatten(jax.tree.structure(self._results), results)

    def _piece(self, equations: list[Any], needed: dict[Any, None], call: core.JaxprEqn | None) -> _Piece:
        whole, defined = self._closed.jaxpr, _variables(var for each in equations for var in each.outvars)
        used = _variables(var for each in equations for var in each.invars)
        inputs = [var for var in used if var not in defined and var not in whole.constvars]
        outputs = [var for var in defined if var in needed]
        jaxpr = whole.replace(invars=inputs, outvars=outputs, eqns=equations)
        evaluate = core.jaxpr_as_fun(self._closed.replace(jaxpr=jaxpr))

        def piece(*arrays: Array) -> list[Array]:
            results = evaluate(*(x.reshape(var.aval.shape) for x, var in zip(arrays, inputs, strict=True)))
            return [x.reshape(x.shape or 1) for x in results]  # PER_DEVICE needs an axis

        in_specs = tuple(self._specs.get(var, PER_DEVICE) for var in inputs)
        out_specs = [self._specs.get(var, PER_DEVICE) for var in outputs]
        mapped = self._stage.shard_map(self._transform(piece), in_specs, out_specs)
        run = jax.jit(mapped, donate_argnums=self._reusable(inputs, outputs, needed) if self._donates else ())
        return _Piece(run, inputs, outputs, call)

    def _reusable(self, inputs: list[Any], outputs: list[Any], needed: dict[Any, None]) -> list[int]:
        """Finds the inputs that nothing needs later, and whose memory suits an output."""

        def layout(var: Any) -> Hashable:
            return var.aval.shape, var.aval.dtype, self._specs.get(var, PER_DEVICE)

        wanted, reusable = list(map(layout, outputs)), []
        for at, var in enumerate(inputs):
            if var not in needed and var not in self._borrowed and layout(var) in wanted:
                wanted.remove(layout(var))
                reusable.append(at)
        return reusable


def _variables(atoms: Iterable[Any]) -> dict[Any, None]:
    """Returns an ordered set, without the literals."""
    return dict.fromkeys(atom for atom in atoms if not isinstance(atom, core.Literal))


def _per_leaf(prefix: Any, tree: Any) -> list[Any]:
    return jax.tree.leaves(jax.tree.broadcast(prefix, tree))
