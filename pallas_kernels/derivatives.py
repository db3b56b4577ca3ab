"""Gives an operator a backward pass of its own, and keeps forward mode, `vmap` and higher derivatives.

`jax.custom_vjp` would forbid forward mode. So an operator's tangent is one linear primitive instead. Run as
it stands, it is the JVP of the operator's plain definition. Transposed, it is the operator's backward pass.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree


def only(wanted: PyTree[bool], tree: PyTree) -> PyTree:
    """Replaces the leaves that are not `wanted` with None."""
    return jax.tree.map(lambda keep, leaf: leaf if keep else None, wanted, tree)


def only_floats(tree: PyTree) -> PyTree:
    return only(jax.tree.map(_is_float, tree), tree)


def any_wanted(wanted: PyTree[bool]) -> bool:
    return any(jax.tree.leaves(wanted))


def of_wanted(function: Callable[..., Any], inputs: tuple[Any, ...], wanted: PyTree[bool]) -> Any:
    """Returns `function` as one of `only(wanted, inputs)`. Its other inputs are then constants."""

    def partial(varied: PyTree) -> Any:
        return function(*jax.tree.map(lambda keep, old, new: new if keep else old, wanted, inputs, varied))

    return partial


def gradients(
    function: Callable[..., Any], inputs: tuple[Any, ...], wanted: PyTree[bool], cotangents: PyTree
) -> tuple[Any, ...]:
    """Pulls `cotangents` back through `function`. A leaf of `inputs` that is not `wanted` gets None."""

    def in_given_dtypes(*arguments: Any) -> Any:
        results = function(*arguments)
        return jax.tree.map(_cast_like, cotangents, results, is_leaf=lambda leaf: leaf is None)

    return jax.vjp(of_wanted(in_given_dtypes, inputs, wanted), only(wanted, inputs))[1](cotangents)[0]


def recomputed_gradients(
    function: Callable[..., Any], inputs: tuple[Any, ...], wanted: PyTree[bool], cotangents: PyTree
) -> tuple[Any, ...]:
    """Does what `gradients` does, but runs nothing of `function` before the cotangents are ready."""
    return fenced(lambda inputs, given: gradients(function, inputs, wanted, given), inputs, cotangents)


def _cast_like(cotangent: Array | None, result: Array) -> Array | None:
    return None if cotangent is None else result.astype(cotangent.dtype)


@dataclasses.dataclass(frozen=True)
class LinearMap:
    """A map from tangents to tangents, and its transpose. Both take a list of residuals, then a list."""

    apply: Callable[[list[Array], list[Array]], list[Array]]
    transpose: Callable[[list[Array], list[Array]], list[Array]]

    def __call__(
        self, residuals: Sequence[Array], tangents: Sequence[Array], avals: Sequence[Any]
    ) -> list[Array]:
        """Applies the map. `avals` are the types of its results."""
        return _tangent_p.bind(*residuals, *tangents, linear=self, kept=len(residuals), avals=tuple(avals))

    def __repr__(self) -> str:
        return "LinearMap"


def _apply(*operands: Array, linear: LinearMap, kept: int, avals: Any) -> list[Array]:
    return linear.apply(list(operands[:kept]), list(operands[kept:]))


def _transpose(cotangents: Any, *operands: Any, linear: LinearMap, kept: int, avals: Any) -> list[Any]:
    results = linear.transpose(list(operands[:kept]), [ad.instantiate_zeros(each) for each in cotangents])
    pairs = zip(operands[kept:], results, strict=True)
    return [None] * kept + [result if ad.is_undefined_primal(operand) else None for operand, result in pairs]


def _jvp(primals: Any, tangents: Any, **parameters: Any) -> Any:
    wanted = tuple(not isinstance(each, ad.Zero) for each in tangents)
    function = of_wanted(functools.partial(_apply, **parameters), tuple(primals), wanted)
    return jax.jvp(function, (only(wanted, tuple(primals)),), (only(wanted, tuple(tangents)),))


def _batch(operands: Any, axes: Any, *, linear: LinearMap, kept: int, avals: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    residuals, in_axes = list(operands[:kept]), (list(axes[:kept]), 0)
    tangents = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[kept:], axes[kept:], strict=True)
    ]
    batched = LinearMap(jax.vmap(linear.apply, in_axes), jax.vmap(linear.transpose, in_axes))
    avals = jax.make_jaxpr(batched.apply)(residuals, tangents).out_avals
    return batched(residuals, tangents, avals), [0] * len(avals)


_tangent_p = Primitive("operator_tangent")
_tangent_p.multiple_results = True
_tangent_p.def_impl(_apply)
_tangent_p.def_abstract_eval(lambda *operands, avals, **parameters: avals)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_transposes[_tangent_p] = _transpose
ad.primitive_jvps[_tangent_p] = _jvp
batching.primitive_batchers[_tangent_p] = _batch


def tangents_with_backward(
    definition: Callable[..., Any],
    backward: Callable[..., tuple[Any, ...]],
    inputs: tuple[Any, ...],
    tangents: tuple[Any, ...],
    outputs: PyTree,
    kept: PyTree,
) -> PyTree:
    """Returns the tangents of `outputs` for a `custom_jvp`, such that reverse mode calls `backward`.

    That is `backward(inputs, kept, cotangents, wanted)`. It returns a gradient for each input, with anything
    where none is wanted, and an integer output's cotangent is None. It need not be differentiable, since
    forward mode and higher derivatives come from `definition`.
    """
    wanted = perturbed(inputs, tangents)
    residuals, residual_tree = jax.tree.flatten((inputs, kept))
    varied, input_tree = jax.tree.flatten(only(wanted, tangents))
    avals, output_tree = jax.tree.flatten(jax.tree.map(_tangent_aval, only_floats(outputs)))

    def apply(residuals: list[Array], tangents: list[Array]) -> list[Array]:
        inputs = jax.tree.unflatten(residual_tree, residuals)[0]
        function = of_wanted(definition, inputs, wanted)
        changes = jax.jvp(function, (only(wanted, inputs),), (jax.tree.unflatten(input_tree, tangents),))[1]
        return [x.astype(t.dtype) for x, t in zip(jax.tree.leaves(only_floats(changes)), avals, strict=True)]

    @jax.custom_jvp
    def transpose(residuals: list[Array], cotangents: list[Array]) -> list[Array]:
        inputs, kept = jax.tree.unflatten(residual_tree, residuals)
        results = backward(inputs, kept, jax.tree.unflatten(output_tree, cotangents), wanted)
        found = [only(keep, each) for keep, each in zip(wanted, results, strict=True) if any_wanted(keep)]
        pairs = zip(jax.tree.leaves(found), jax.tree.leaves(only(wanted, inputs)), strict=True)
        return [gradient.astype(x.dtype) for gradient, x in pairs]

    def transposed_definition(residuals: list[Array], cotangents: list[Array]) -> list[Array]:
        inputs = jax.tree.unflatten(residual_tree, residuals)[0]
        return jax.tree.leaves(
            gradients(definition, inputs, wanted, jax.tree.unflatten(output_tree, cotangents))
        )

    transpose.defjvp(lambda primals, changes: jax.jvp(transposed_definition, primals, changes))
    found = iter(LinearMap(apply, jax.jit(transpose, inline=True))(residuals, varied, avals))
    return jax.tree.map(lambda x: next(found) if _is_float(x) else no_tangent(x), outputs)


def perturbed(inputs: PyTree, tangents: PyTree) -> PyTree[bool]:
    """Says which leaves have a tangent, in the rule of a `custom_jvp` with symbolic zeros."""
    return jax.tree.map(lambda x, t: _is_float(x) and not isinstance(t, SymbolicZero), inputs, tangents)


def no_tangent(x: Array) -> SymbolicZero:
    return SymbolicZero(_tangent_aval(x))


def fenced(function: Callable[..., Any], *operands: PyTree) -> PyTree:
    """Calls `function` so that none of its work starts before all the operands are ready.

    On a CPU, XLA may drop optimisation barriers and start everything as early as it can. All layers would
    compute their activations again, or widen their weights, at once. Work cannot leave a branch, though.
    """
    if jax.default_backend() != "cpu":
        return function(*lax.optimization_barrier(operands))
    traced_once = jax.jit(function, inline=True)

    def never(*operands: PyTree) -> PyTree:
        return jax.tree.map(jnp.zeros_like, traced_once(*operands))

    return lax.cond(lax.optimization_barrier(jnp.bool_(True)), traced_once, never, *operands)


def _tangent_aval(x: Array) -> Any:
    return jax.typeof(x).to_tangent_aval()


def _is_float(x: Array) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)
