"""KDA without loops: matrix products over fixed chunks of rows, whichever sequences they belong to."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from pallas_kernels.arithmetic import einsum
from pallas_kernels.kda import gates
from pallas_kernels.kda.xla import FORGET_ALL
from pallas_kernels.loop_free import rewritten

CHUNK = 64


def _kda(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, boundaries: Array, states: Array
) -> tuple[Array, Array]:
    row, dtype = jnp.arange(len(q))[:, None], v.dtype
    member = (boundaries[:-1] <= row) & (row < boundaries[1:])
    inputs = [x.astype(jnp.float32) for x in (q, k, v, jnp.maximum(log_decay, FORGET_ALL), beta[..., None])]
    # Sequences share products, in which a factor of zero would not hide NaN. So what is not finite
    # is cleared, and its own sequence alone is spoilt afterwards, from that row on.
    sound_row = jnp.isfinite(jnp.concatenate(inputs, axis=-1)).all(axis=(1, 2))[:, None]
    sound_state = jnp.isfinite(states).all(axis=(1, 2, 3))
    spoilt_from = jnp.where(sound_state, jnp.where(member & ~sound_row, row, len(q)).min(axis=0), 0)
    inputs = [jnp.where((sound_row & (row < boundaries[-1]))[..., None], x, 0) for x in inputs]
    current, reads = jnp.where(sound_state[:, None, None, None], states, 0), []
    for start in range(0, len(q), CHUNK):
        read, current = _chunk(current, *(x[start : start + CHUNK] for x in (member, *inputs)))
        reads.append(read)
    spoilt = member & (row >= spoilt_from)
    out = jnp.where(spoilt.any(axis=1)[:, None, None], jnp.nan, jnp.concatenate(reads))
    current = jnp.where(spoilt.any(axis=0)[:, None, None, None], jnp.nan, current)
    return out.astype(dtype), jnp.where(member.any(axis=0)[:, None, None, None], current, states)


def _chunk(
    states: Array,
    member: Bool[Array, "rows sequences"],
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
) -> tuple[Array, Array]:
    row = jnp.arange(len(q))
    together = (member[:, None] & member).any(axis=-1)
    up_to, after = together & (row <= row[:, None]), together & (row > row[:, None])

    def decay_over(spans: Bool[Array, "*spans rows"]) -> Float[Array, "*spans heads key"]:
        # Each span is summed by itself. A difference of running sums would lose a slow decay that
        # follows a fast one, and a quotient of exponentials would overflow.
        return jnp.exp(einsum("...t,thk->...hk", spans.astype(jnp.float32), log_decay))

    def by_sequence(x: Float[Array, "rows heads key"]) -> Float[Array, "rows sequences heads key"]:
        return jnp.where(member[..., None, None], x[:, None], 0)

    decayed_keys, both = decay_over(up_to[:, None] & after) * k, jnp.stack([k, q])
    key_overlap, query_overlap = jnp.where(up_to, einsum("xihk,ijhk->xhij", both, decayed_keys), 0)
    since_start = decay_over(up_to)
    recalled, read = (einsum("ishk,shkv->ihv", by_sequence(x * since_start), states) for x in (k, q))
    inverse = _unit_lower_inverse(beta.transpose(1, 0, 2) * key_overlap)
    updates = einsum("hij,jhv->ihv", inverse, beta * (v - recalled))
    written = einsum("jshk,jhv->shkv", by_sequence(k * decay_over(after)), updates)
    return read + einsum("hij,jhv->ihv", query_overlap, updates), decay_over(member.T)[
        ..., None
    ] * states + written


def _unit_lower_inverse(matrix: Float[Array, "heads size size"]) -> Float[Array, "heads size size"]:
    """That of the identity plus the part below the diagonal.

    Substitution by blocks that double: a power series cancels badly when keys repeat.
    """
    size = matrix.shape[-1]
    inverse = jnp.broadcast_to(jnp.eye(size, dtype=jnp.float32), matrix.shape)
    for doublings in range((size - 1).bit_length()):
        block = np.arange(size, dtype=np.int32) >> doublings
        # Odd blocks of rows meet the even block of columns just before them.
        corners = jnp.where(jnp.asarray(np.where(block % 2, block - 1, -1))[:, None] == block, matrix, 0)
        inverse -= einsum("hij,hjk->hik", inverse, einsum("hij,hjk->hik", corners, inverse))
    return inverse


kda = rewritten(_kda)
gated_kda = rewritten(functools.partial(gates.around, _kda))
