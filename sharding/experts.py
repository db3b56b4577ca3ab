"""Routed experts that are spread over devices, inside `shard_map`. The nth device has the nth run of them."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from sharding import collectives
from sharding.rules import Axes

# The weighted sum of this device's experts, from tokens, their experts' numbers here (or -1), and shares.
Experts = Callable[[Array, Array, Array], Array]

_MARGIN = 1.25


def own_experts(ids: Int[Array, "*shape"], each: int, device: Array | int) -> Int[Array, "*shape"]:
    """Experts' numbers on a device that has `each` of them, and -1 for those of the others."""
    return jnp.where(ids // each == device, ids % each, -1)


def load_of_devices(
    ids: Int[Array, "tokens picks"], used: Array, each: int, devices: int
) -> Int[Array, " devices"]:
    """How many pairs of a token and an expert each computes."""
    return jnp.sum(_goes_to(ids, used, each, devices), axis=(1, 2), dtype=jnp.int32)


def capacity(tokens: int, picks: int, devices: int) -> int:
    """The tokens that a device sends to another in a round: enough, nearly always, if routing is even."""
    expected = tokens * (1 - (1 - 1 / devices) ** picks)
    return min(tokens, math.ceil(max(_MARGIN * expected, expected + 3 * expected**0.5)))


def dispatched(
    experts: Experts,
    x: Float[Array, "tokens inputs"],
    ids: Int[Array, "tokens picks"],
    shares: Float[Array, "tokens picks"],
    used: Array,
    each: int,
    axes: Axes,
) -> Float[Array, "tokens inputs"]:
    """A token goes once to each device that has any of its experts, and their weighted sum comes back.

    An all-to-all has a fixed size, so uneven routing takes more rounds. No token is dropped.
    """
    (tokens, picks), devices = ids.shape, collectives.size(axes)
    wanted, size = _goes_to(ids, used, each, devices).any(axis=2), capacity(tokens, picks, devices)
    rounds, device = -(-tokens // size), jnp.arange(devices)[:, None]
    places = jnp.where(wanted, jnp.cumsum(wanted, axis=1) - 1, rounds * size)
    queues = (
        jnp.full((devices, rounds * size), tokens).at[device, places].set(jnp.arange(tokens), mode="drop")
    )

    def one_round(out: Array, queue: Int[Array, "devices size"]) -> Array:
        theirs = own_experts(ids.at[queue].get(mode="fill", fill_value=-1), each, device[..., None])
        sent = (
            x.at[queue].get(mode="fill", fill_value=0),
            theirs,
            shares.at[queue].get(mode="fill", fill_value=0),
        )
        answers = experts(*(collectives.all_to_all(part.reshape(devices * size, -1), axes) for part in sent))
        return out.at[queue.ravel()].add(
            collectives.all_to_all(answers, axes).astype(jnp.float32), mode="drop"
        )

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
