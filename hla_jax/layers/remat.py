"""Rematerialisation, also called gradient checkpointing."""

from collections.abc import Callable
from typing import Any

import jax

from pallas_kernels.derivatives import fenced, of_wanted, only, only_floats, perturbed, tangents_with_backward
from pallas_kernels.dispatch import MIXER_OUTPUT, PRODUCT, SELECTION

LARGEST_KEPT_PRODUCT = 16 << 20  # bytes

_is_costly = jax.checkpoint_policies.save_only_these_names(MIXER_OUTPUT, SELECTION)
_is_product = jax.checkpoint_policies.save_only_these_names(PRODUCT)


def rematerialised(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the backward pass compute most activations of `function` again, so that they are not kept.

    It keeps the results of attention, KDA and selection, which cost far more time than memory. It also keeps
    each matrix product of up to `LARGEST_KEPT_PRODUCT` bytes, so short batches pay almost no time for it.
    """
    # Without the jit, JAX would pass each kept array through `reduce_precision`, which copies it.
    checkpointed = jax.checkpoint(jax.jit(function), policy=_is_kept)

    def derivative(primals: Any, tangents: Any) -> Any:
        wanted = perturbed(primals, tangents)
        varied = of_wanted(checkpointed, primals, wanted)

        def with_floats(inputs: Any) -> Any:
            return only_floats(outputs := varied(inputs)), outputs

        _, pull_back, outputs = jax.vjp(with_floats, only(wanted, primals), has_aux=True)
        return outputs, tangents_with_backward(checkpointed, _backward, primals, tangents, outputs, pull_back)

    run = jax.custom_jvp(lambda *arguments: function(*arguments))
    run.defjvp(derivative, symbolic_zeros=True)
    return run


def _backward(inputs: Any, pull_back: Any, cotangents: Any, wanted: Any) -> Any:
    """`jax.checkpoint` alone saves little on a CPU, for the reason that `fenced` gives."""
    return fenced(lambda pull_back, cotangents: pull_back(cotangents)[0], pull_back, cotangents)


def _is_kept(primitive: Any, *operands: Any, **parameters: Any) -> bool:
    if _is_product(primitive, *operands, **parameters):
        return operands[0].size * operands[0].dtype.itemsize <= LARGEST_KEPT_PRODUCT
    return _is_costly(primitive, *operands, **parameters)
