"""Expert parallelism for MoE, inside `shard_map`. The nth device has the nth contiguous range of experts."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from sharding import collectives
from sharding.rules import Axes

# (tokens, local expert ids or -1, routing weights) -> the weighted sum of this device's experts
Experts = Callable[[Array, Array, Array], Array]

_MARGIN = 1.25


def local_experts(ids: Int[Array, "*shape"], each: int, device: Array | int) -> Int[Array, "*shape"]:
    """Maps expert ids to local ids on `device`, or to -1 if elsewhere. Every device has `each` experts."""
    return jnp.where(ids // each == device, ids % each, -1)


def device_loads(
    ids: Int[Array, "tokens picks"], used: Array, each: int, devices: int
) -> Int[Array, " devices"]:
    """Counts the (token, expert) pairs that each device computes."""
    return jnp.sum(_goes_to(ids, used, each, devices), axis=(1, 2), dtype=jnp.int32)


def capacity(tokens: int, picks: int, devices: int) -> int:
    """Tokens that one device can send another in a round: nearly always enough, if routing is balanced."""
    expected = tokens * (1 - (1 - 1 / devices) ** picks)
    return min(tokens, math.ceil(max(_MARGIN * expected, expected + 3 * expected**0.5)))


def dispatch_and_combine(
    experts: Experts,
    x: Float[Array, "tokens inputs"],
    ids: Int[Array, "tokens picks"],
    shares: Float[Array, "tokens picks"],
    used: Array,
    each: int,
    axes: Axes,
) -> Float[Array, "tokens inputs"]:
    """Sends a token once to each device that has any of its experts, and returns their weighted sum.

    An all-to-all has a fixed size, so uneven routing takes more rounds. No token is dropped.
    """
    (tokens, picks), devices = ids.shape, collectives.size(axes)
    wanted, size = _goes_to(ids, used, each, devices).any(axis=2), capacity(tokens, picks, devices)
    rounds, device = -(-tokens // size), jnp.arange(devices)[:, None]
    places = jnp.where(wanted, jnp.cumsum(wanted, axis=1) - 1, rounds * size)
    empty = jnp.full((devices, rounds * size), tokens)
    queues = empty.at[device, places].set(jnp.arange(tokens), mode="drop")

    def one_round(out: Array, queue: Int[Array, "devices size"]) -> Array:
        local_ids = local_experts(ids.at[queue].get(mode="fill", fill_value=-1), each, device[..., None])
        rows, weights = (part.at[queue].get(mode="fill", fill_value=0) for part in (x, shares))
        sent = (part.reshape(devices * size, -1) for part in (rows, local_ids, weights))
        results = experts(*(collectives.all_to_all(part, axes) for part in sent))
        returned = collectives.all_to_all(results, axes).astype(jnp.float32)
        return out.at[queue.ravel()].add(returned, mode="drop")

    out = jnp.zeros(x.shape, jnp.float32)
    if rounds == 1:
        return one_round(out, queues)
    by_round = queues.reshape(devices, rounds, size).swapaxes(0, 1)
    busy = collectives.psum(jnp.sum(by_round < tokens, axis=(1, 2)), axes) > 0

    def if_busy(out: Array, this: tuple[Array, Array]) -> tuple[Array, None]:
        return lax.cond(this[0], one_round, lambda out, _: out, out, this[1]), None

    return lax.scan(if_busy, out, (busy, by_round))[0]


def _goes_to(ids: Array, used: Array, each: int, devices: int) -> Bool[Array, "devices tokens picks"]:
    return (ids // each == jnp.arange(devices)[:, None, None]) & (jnp.arange(len(ids)) < used)[:, None]
