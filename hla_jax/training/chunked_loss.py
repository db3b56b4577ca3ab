"""Cross-entropy through the model's head, a few rows at a time, so that all the logits are never held."""

import functools
from collections.abc import Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Int

from hla_jax.layers.model import Model

_LOGITS_HELD, _LEAST_ROWS, _MOST_ROWS = 1 << 24, 128, 512


def cross_entropy(
    model: Model,
    hidden: Float[Array, "*tokens width"],
    targets: Int[Array | np.ndarray, " *tokens"],
    weights: Float[Array | np.ndarray, " *tokens"],
) -> Float[Array, ""]:
    """Sums `weights` times the cross-entropy of `model.logits(hidden)` with `targets`.

    Rows of weight 0 cost nothing. Gradients are made while each chunk's logits are at hand, so the
    backward pass does not compute them again. A target out of range gives NaN.
    """
    chex.assert_shape([targets, weights], hidden.shape[:-1])
    leaves, structure = jax.tree.flatten(model)
    of_head = set(map(id, jax.tree.leaves(model.output_matrix)))
    head = tuple(at for at, leaf in enumerate(leaves) if id(leaf) in of_head)
    rows = min(max(_LEAST_ROWS, 1 << (_LOGITS_HELD // model.config.vocab_size).bit_length() - 1), _MOST_ROWS)
    rows, weights = min(rows, targets.size), lax.stop_gradient(jnp.asarray(weights, jnp.float32))

    order = jnp.argsort(weights.ravel() == 0)

    def chunked(x: Any) -> Array:
        flat = jnp.asarray(x).reshape(targets.size, -1)[order]
        return jnp.pad(flat, [(0, -len(flat) % rows), (0, 0)]).reshape(-1, rows, flat.shape[1])

    return _loss(structure, head, leaves, chunked(hidden), chunked(targets), chunked(weights))


def _chunks(
    structure: Any,
    trained: Sequence[int] | None,
    leaves: list[Any],
    hidden: Array,
    targets: Array,
    weights: Array,
) -> tuple[Array, list[Array], Array]:
    """Returns the loss, and unless `trained` is None its gradients for those leaves and for `hidden`."""

    def logits_of(own: list[Array], rows: Array) -> Array:
        replaced = dict(zip(trained or (), own, strict=True))
        return jax.tree.unflatten(structure, [replaced.get(at, x) for at, x in enumerate(leaves)]).logits(
            rows
        )

    def add_chunk(at: Array, sums: tuple[Array, list[Array], Array]) -> tuple[Array, list[Array], Array]:
        loss, for_head, for_hidden = sums
        if trained is None:
            logits = logits_of([], hidden[at])
        else:
            logits, backward = jax.vjp(logits_of, [leaves[each] for each in trained], hidden[at])
        peak = logits.max(axis=1, keepdims=True)
        shares = jnp.exp(logits - peak)
        total = shares.sum(axis=1, keepdims=True)
        wanted = logits.at[np.arange(len(logits))[:, None], targets[at]].get(
            mode="fill", wrap_negative_indices=False
        )
        loss += jnp.where(weights[at] != 0, weights[at] * (jnp.log(total) + (peak - wanted)), 0).sum()
        if trained is None:
            return loss, for_head, for_hidden
        is_target = jnp.arange(logits.shape[1]) == targets[at]
        own, rows = backward(shares * (weights[at] / total) - is_target * weights[at])
        return loss, list(map(jnp.add, for_head, own)), for_hidden.at[at].set(rows)

    for_head = [jnp.zeros_like(leaves[at], jnp.float32) for at in trained or ()]
    used = (weights != 0).any(axis=(1, 2)).sum()
    return lax.fori_loop(0, used, add_chunk, (jnp.float32(0), for_head, jnp.zeros_like(hidden)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _loss(structure: Any, head: tuple[int, ...], *arrays: Any) -> Array:
    return _chunks(structure, None, *arrays)[0]


@functools.partial(_loss.defjvp, symbolic_zeros=True)
def _loss_and_change(structure: Any, head: tuple[int, ...], arrays: Any, changes: Any) -> tuple[Array, Array]:
    of_leaves, of_hidden, *_ = changes
    trained = [at for at in head if not isinstance(of_leaves[at], SymbolicZero)]
    loss, for_head, for_hidden = _chunks(structure, trained, *arrays)
    pairs = zip([*for_head, for_hidden], [*(of_leaves[at] for at in trained), of_hidden], strict=True)
    terms = (
        (gradient.astype(jnp.float32) * change).sum()
        for gradient, change in pairs
        if not isinstance(change, SymbolicZero)
    )
    return loss, sum(terms, jnp.float32(0))
