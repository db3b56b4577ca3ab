"""Calls into native.cc."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.cpu.library import Library, as_stored, floats
from pallas_kernels.routing import RoutingRule


def route(
    library: Library,
    logits: Array,
    bias: Array | None,
    ranking: Array | None,
    experts: Array | None,
    *,
    rule: RoutingRule,
) -> tuple[Array, Array, Array]:
    chosen = len(logits), rule.active
    results = floats(*logits.shape), jax.ShapeDtypeStruct(chosen, jnp.int32), floats(*chosen)
    arguments = logits, *as_stored(bias, ranking), jnp.asarray([] if experts is None else experts, jnp.int32)
    options: dict[str, Any] = dataclasses.asdict(rule) | {"scale": float(rule.scale)}
    return tuple(library.call("route", results, *arguments, **options))
