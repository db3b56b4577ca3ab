"""Gives each request its caller's hooks, and runs them on that request's rows alone."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hla_jax.engine.requests import Request, RequestHooks
from hla_jax.engine.scheduler import Chunk
from hla_jax.layers.hook_runner import HookedRows, HookRunner, Point
from hla_jax.layers.user_hooks import HookSet


def bind(requests: Sequence[Request], hooks: HookSet, first_place: int = 0) -> None:
    """Gives hooks to the requests of one call that have none yet. A cache made under others is not used."""
    for place, request in enumerate(requests, first_place):
        request.hooks = request.hooks or RequestHooks(hooks, place, {})
        if request.start_cache and not request.start_cache.serves(request.hook_set):
            request.start_cache = None


def runner_for(chunks: Sequence[Chunk]) -> HookRunner | None:
    hooked = [_rows_of(chunk.request, chunk.rows, chunk.start) for chunk in chunks if chunk.request.hook_set]
    for each in hooked:
        if each.positions[0] == 0:  # it may have been preempted
            each.earlier_keys.clear()
    return HookRunner(hooked, hooked) if hooked else None


def hooked_logits(
    logits: Float[Array, "rows vocab"], wanted: Sequence[tuple[Any, ...]]
) -> Float[Array, "rows vocab"]:
    """Runs the hooks at `logits`. Each row of `wanted` starts with its request and its position."""
    hooked, row = [], 0
    for request, group in itertools.groupby(wanted, key=lambda each: each[0]):
        positions = [position for _, position, *_ in group]
        if "logits" in request.hook_set.functions:
            hooked.append(_rows_of(request, slice(row, row + len(positions)), positions[0]))
        row += len(positions)
    if not hooked:
        return logits
    return jnp.asarray(*Point("logits").answer(HookRunner(hooked, hooked), "logits", np.asarray(logits)))


def _rows_of(request: Request, rows: slice, start: int) -> HookedRows:
    assert request.hooks
    (hook_set, place, earlier_keys), count = request.hooks, rows.stop - rows.start
    positions = np.arange(start, start + count)
    return HookedRows(hook_set, rows, positions, np.full(count, place), earlier_keys, request.fail)
