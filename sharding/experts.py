"""Expert parallelism for MoE, inside `shard_map`. The nth device has the nth contiguous range of experts."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from sharding import collectives
from sharding.ragged import RaggedRound
from sharding.rules import Axes

# (tokens, local expert ids or -1, routing weights, rows in use) -> the weighted sum of this device's experts
Experts = Callable[[Array, Array, Array, Any], Array]
Totals = tuple[Float[Array, "tokens inputs"], Int[Array, " each"]]
"""Each token's weighted sum of its experts, and the tokens that each of this device's experts computed."""

_MARGIN = 1.25
_FEW_TOKENS = 16  # these go in one round, since agreeing on the rounds would cost more than the padding


def local_experts(ids: Int[Array, "*shape"], each: int, device: Array | int) -> Int[Array, "*shape"]:
    """Maps expert ids to local ids on `device`, or to -1 if elsewhere. Every device has `each` experts."""
    return jnp.where(ids // each == device, ids % each, -1)


def expert_loads(local_ids: Int[Array, "tokens picks"], used: Any, each: int) -> Int[Array, " each"]:
    """Counts how often the first `used` tokens pick each of this device's experts."""
    is_picked = (local_ids[..., None] == jnp.arange(each)) & (jnp.arange(len(local_ids)) < used)[
        :, None, None
    ]
    return jnp.sum(is_picked, axis=(0, 1), dtype=jnp.int32)


def capacity(tokens: int, picks: int, devices: int) -> int:
    """Tokens that one device can send another in a round: nearly always enough, if routing is balanced."""
    if tokens <= _FEW_TOKENS:
        return tokens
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
    *,
    ragged: bool = False,
) -> Totals:
    """Sends a token once to each device that has any of its experts, and returns their weighted sum.

    A device's buffer has a fixed size, so uneven routing takes more rounds. No token is dropped.
    With `ragged`, which needs a platform that has `ragged_all_to_all`, no padding is sent.
    """
    devices = collectives.size(axes)
    is_used = jnp.arange(len(ids)) < used
    wanted = (ids // each == jnp.arange(devices)[:, None, None]).any(axis=2) & is_used
    tokens = _Tokens(x, ids, shares, each)
    one_round, rounds, is_busy = (_ragged_rounds if ragged else _fixed_rounds)(experts, tokens, wanted, axes)
    totals = jnp.zeros(x.shape, jnp.float32), jnp.zeros(each, jnp.int32)
    if rounds == 1:
        return one_round(totals, 0)

    def if_busy(totals: Totals, this: tuple[Array, Array]) -> tuple[Totals, None]:
        return lax.cond(this[0], one_round, lambda totals, _: totals, totals, this[1]), None

    return lax.scan(if_busy, totals, (is_busy(), jnp.arange(rounds)))[0]


class _Tokens(NamedTuple):
    x: Array
    ids: Array
    shares: Array
    each: int

    def rows(self, queue: Int[Array, " rows"], targets: Int[Array, " rows"]) -> tuple[Array, Array, Array]:
        """Gathers these tokens for these devices. An index past the last gives a row without experts."""
        ids = self.ids.at[queue].get(mode="fill", fill_value=-1)
        x, shares = (part.at[queue].get(mode="fill", fill_value=0) for part in (self.x, self.shares))
        return x, local_experts(ids, self.each, targets[:, None]), shares


class _Rounds(NamedTuple):
    run: Callable[[Totals, Any], Totals]
    """Adds the round of this number to the totals."""
    most: int
    is_busy: Callable[[], Bool[Array, " rounds"]]
    """Finds the rounds in which any device sends something. All devices get the same answer."""


def _fixed_rounds(
    experts: Experts, tokens: _Tokens, wanted: Bool[Array, "devices tokens"], axes: Axes
) -> _Rounds:
    """In a round, each device sends each other one the same number of rows, some of which are padding."""
    devices, count = wanted.shape
    size = capacity(count, tokens.ids.shape[1], devices)
    rounds, device = -(-count // size), jnp.arange(devices)
    places = jnp.where(wanted, jnp.cumsum(wanted, axis=1) - 1, rounds * size)
    empty = jnp.full((devices, rounds * size), count)
    queues = empty.at[device[:, None], places].set(jnp.arange(count), mode="drop")
    queues = queues.reshape(devices, rounds, size).swapaxes(0, 1).reshape(rounds, -1)

    def exchange(rows: Array, _: None = None) -> Array:
        return collectives.all_to_all(rows, axes)

    def one_round(totals: Totals, number: Any) -> Totals:
        queue = queues[number]
        x, ids, shares = _in_one_message(exchange, tokens.rows(queue, device.repeat(size)), None)
        returned = exchange(experts(x, ids, shares, len(x))).astype(jnp.float32)
        return totals[0].at[queue].add(returned, mode="drop"), totals[1] + expert_loads(
            ids, len(x), tokens.each
        )

    return _Rounds(one_round, rounds, lambda: collectives.psum(jnp.sum(queues < count, axis=1), axes) > 0)


def _ragged_rounds(
    experts: Experts, tokens: _Tokens, wanted: Bool[Array, "devices tokens"], axes: Axes
) -> _Rounds:
    """In a round, each device fills one buffer with the rows that wait for it, whoever sends them."""
    (devices, count), picks = wanted.shape, tokens.ids.shape[1]
    size, most_sent = devices * capacity(count, picks, devices), count * min(picks, devices)
    counts = collectives.all_gather(jnp.sum(wanted, axis=1, dtype=jnp.int32)[None], axes)
    targets, queue = jnp.nonzero(wanted, size=most_sent, fill_value=(0, count))
    outgoing = tokens.rows(queue, targets)

    # A token's results are gathered, since a GPU adds scattered rows in no fixed order.
    homes = tokens.ids // tokens.each
    repeats_a_device = jnp.tril(homes[:, :, None] == homes[:, None, :], -1).any(axis=2)
    places = jnp.where(wanted, jnp.cumsum(wanted).reshape(wanted.shape) - 1, most_sent)
    places = places.at[homes, jnp.arange(count)[:, None]].get(
        mode="fill", fill_value=most_sent, wrap_negative_indices=False
    )
    places = jnp.where(repeats_a_device, most_sent, places)

    def send(rows: Array, this: RaggedRound) -> Array:
        return this.send(rows, size, axes)

    def one_round(totals: Totals, number: Any) -> Totals:
        this = RaggedRound.of(counts, number, size, collectives.index(axes))
        x, ids, shares = _in_one_message(send, outgoing, this)
        returned = this.send_back(experts(x, ids, shares, this.received), most_sent, axes)
        out = returned.at[places].get(mode="fill", fill_value=0).sum(axis=1, dtype=jnp.float32)
        return totals[0] + out, totals[1] + expert_loads(ids, this.received, tokens.each)

    rounds = -(-devices * count // size)
    return _Rounds(one_round, rounds, lambda: jnp.arange(rounds) * size < counts.sum(axis=0).max())


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_one_message(
    send: Callable[[Array, Any], Array], parts: tuple[Array, ...], route: Any
) -> tuple[Array, ...]:
    """Applies `send(part, route)` to matrices of any dtypes, in one collective that carries their bits."""
    word = jnp.dtype(f"uint{8 * min(part.dtype.itemsize for part in parts)}")
    words = [lax.bitcast_convert_type(part, word) for part in parts]
    flat = [each.reshape(len(each), -1) for each in words]
    message = send(jnp.concatenate(flat, axis=1), route)
    pieces = jnp.split(message, np.cumsum([each.shape[1] for each in flat[:-1]]), axis=1)
    return tuple(
        lax.bitcast_convert_type(piece.reshape(-1, *like.shape[1:]), part.dtype)
        for piece, like, part in zip(pieces, words, parts, strict=True)
    )


@_in_one_message.defjvp
def _with_tangents(send: Callable[[Array, Any], Array], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Bits have no derivative, so each tangent travels by itself."""
    received = _in_one_message(send, *primals)
    return received, tuple(
        np.zeros(out.shape, tangent.dtype)
        if tangent.dtype == jax.dtypes.float0
        else send(tangent, primals[1])
        for out, tangent in zip(received, tangents[0], strict=True)
    )
