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
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree


def only(wanted: PyTree[bool], tree: PyTree) -> PyTree:
    """Replaces the leaves that are not `wanted` with None."""
    return jax.tree.map(lambda keep, leaf: leaf if keep else None, wanted, tree)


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
    wanted: PyTree[bool],
    tangents: PyTree,
    outputs: PyTree,
    reads_outputs: bool,
) -> list[Array]:
    """Returns the tangents of the floats among `outputs`, such that reverse mode calls `backward`.

    That is `backward(inputs, outputs, cotangents, wanted)`, whose `outputs` are None unless it
    `reads_outputs`. It returns a gradient for each input, with anything where none is wanted. It need not be
    differentiable, since forward mode and higher derivatives come from `definition`.
    """
    residuals, residual_tree = jax.tree.flatten((inputs, outputs if reads_outputs else None))
    floats = jax.tree.map(is_float, outputs)
    input_tree, output_tree = jax.tree.structure(tangents), jax.tree.structure(only(floats, outputs))
    avals = [jax.typeof(each).to_tangent_aval() for each in jax.tree.leaves(only(floats, outputs))]

    def apply(residuals: list[Array], tangents: list[Array]) -> list[Array]:
        inputs = residual_tree.unflatten(residuals)[0]
        varied = only(wanted, inputs), input_tree.unflatten(tangents)
        changes = jax.jvp(of_wanted(definition, inputs, wanted), varied[:1], varied[1:])[1]
        return [x.astype(t.dtype) for x, t in zip(jax.tree.leaves(only(floats, changes)), avals, strict=True)]

    @jax.custom_jvp
    def transpose(residuals: list[Array], cotangents: list[Array]) -> list[Array]:
        inputs, outputs = residual_tree.unflatten(residuals)
        results = backward(inputs, outputs, output_tree.unflatten(cotangents), wanted)
        found = [only(keep, each) for keep, each in zip(wanted, results, strict=True) if any_wanted(keep)]
        pairs = zip(jax.tree.leaves(found), jax.tree.leaves(only(wanted, inputs)), strict=True)
        return [gradient.astype(x.dtype) for gradient, x in pairs]

    def transposed_definition(residuals: list[Array], cotangents: list[Array]) -> list[Array]:
        inputs = residual_tree.unflatten(residuals)[0]
        return jax.tree.leaves(gradients(definition, inputs, wanted, output_tree.unflatten(cotangents)))

    transpose.defjvp(lambda primals, changes: jax.jvp(transposed_definition, primals, changes))
    return LinearMap(apply, transpose)(residuals, jax.tree.leaves(tangents), avals)


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
