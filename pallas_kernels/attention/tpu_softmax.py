"""The TPU attention kernel: an online softmax over KV cache rows that are listed in scalar memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.reference import MASKED
from pallas_kernels.tpu import LANES
from pallas_kernels.tpu.launch import Blocked, dot, factor_dtype, iota, launch, size_of
from pallas_kernels.tpu.pages import MIN_PIECE, Pages, as_scalar_rows, buffers_for, double_buffered

KEYS = {"dense": 512, "block": 512, "token": 128}  # keys per step


class ReadPlan(NamedTuple):
    """The parts of the KV cache that each tile of queries reads."""

    kind: str
    lists: Int[Array, "lists entries"]  # indices of the pool's pieces, or of its rows if `kind` is "token"
    list_of: Int[Array, " tiles"]
    length: Int[Array, " tiles"]  # rows that each tile reads from its list
    seen: Int[Array, "tiles ..."]
    """If dense, how many rows each query sees. Otherwise, whether the tile sees each row."""


def attend(
    interpret: bool,
    q: Float[Array, "key_heads tiles queries key"],
    pages: Pages,
    plan: ReadPlan,
    count: Array,
    scale: float,
    values: tuple[int, int],
) -> list[Array]:
    """Returns the outputs and log-sum-exps. Only the first `count` tiles are computed."""
    kind, keys, (key_heads, tiles, queries, key) = plan.kind, KEYS[plan.kind], q.shape
    value, width, dtype = values[1] - values[0], pages.rows.shape[3], factor_dtype(q, pages.rows)
    rows_in_entry = 1 if kind == "token" else pages.piece
    lists = as_scalar_rows(plan.lists, keys // rows_in_entry)
    most = lists.shape[2] * rows_in_entry
    if kind == "dense":
        seen = plan.seen[..., None]
    else:
        seen = jnp.pad(plan.seen, [(0, 0), (0, most - plan.seen.shape[1])]).reshape(tiles, -1, 1, keys)
    # A copy cannot start inside a tile of the memory, so a single row comes with its neighbours.
    copied = MIN_PIECE if kind == "token" else pages.piece
    pool = pages.rows.reshape(key_heads, -1, copied, width)

    def kernel(_: Any, length: Any, entries: Any, q: Any, seen: Any, pool: Any, *refs: Any) -> None:
        out, lse, peak, total, sums, buffers, done, *gathered = refs
        head, last = pl.program_id(0), length[pl.program_id(1)]
        peak[...] = jnp.full(peak.shape, MASKED, jnp.float32)
        total[...], sums[...] = jnp.zeros(total.shape, jnp.float32), jnp.zeros(sums.shape, jnp.float32)

        def absorb(step: Array, buffer: Any) -> None:
            if kind == "token":
                rows = _selected_rows(buffer, lambda n: entries[0, step * keys + n], *gathered)
            else:
                rows = buffer[...].reshape(keys, width)
            if kind == "dense":
                visible = step * keys + iota((1, keys), 1) < seen[...]
                kept = step * keys + iota((keys, 1), 0) < last
            else:
                visible, kept = seen[step] > 0, jnp.broadcast_to(seen[step], (LANES, keys)).T[:, :1] > 0
            rows = jnp.where(kept, rows.astype(jnp.float32), 0.0).astype(dtype)  # the rest may be NaN
            scores = jnp.where(visible, scale * dot(q[...], rows[:, :key], transposed=True), 2 * MASKED)
            higher = jnp.maximum(peak[...], scores.max(axis=1, keepdims=True))
            weights, shrink = jnp.exp(scores - higher), jnp.exp(peak[...] - higher)
            peak[...], total[...] = higher, total[...] * shrink + weights.sum(axis=1, keepdims=True)
            sums[...] = sums[...] * shrink + dot(weights.astype(dtype), rows[:, slice(*values)])

        shift = (copied // rows_in_entry).bit_length() - 1
        double_buffered(
            lambda n: pool.at[head, entries[0, n] >> shift], buffers, done, pl.cdiv(last, keys), absorb
        )
        divisor = jnp.where(total[...] == 0, 1.0, total[...])  # a token that sees nothing gives zeros
        out[...], lse[...] = (sums[...] / divisor).astype(out.dtype), peak[...] + jnp.log(divisor)

    def by_tile(array: Any) -> Blocked:
        return Blocked(array, (None, None, *array.shape[2:]), lambda h, t, *_: (h, t, 0, 0))

    outs = [jax.ShapeDtypeStruct((*q.shape[:3], n), d) for n, d in ((value, q.dtype), (1, jnp.float32))]
    scratch = [pltpu.VMEM((queries, n), jnp.float32) for n in (1, 1, value)]
    scratch += buffers_for(pages, keys * copied // rows_in_entry, copied)
    pairs = key_heads * tiles * queries * most
    return launch(
        interpret,
        kernel,
        (plan.list_of, plan.length),
        [
            Blocked(lists, (None, *lists.shape[1:]), lambda h, t, list_of, _: (list_of[t], 0, 0), True),
            by_tile(q),
            Blocked(seen, (None, *seen.shape[1:]), lambda h, t, *_: (t, *[0] * (seen.ndim - 1))),
            pool,
        ],
        list(map(by_tile, outs)),
        scratch + [pltpu.VMEM((keys, width), jnp.float32)] * (kind == "token"),
        name=f"{kind}_attention",
        grid=(key_heads, count),
        products=pairs * (key + value),
        traffic=key_heads * tiles * lists.shape[2] * copied * width * pool.dtype.itemsize + size_of(q, outs),
        exponentials=pairs,
    )


def _selected_rows(buffer: Any, row_of: Callable[[Array], Array], gathered: Any) -> Array:
    """Extracts the selected row from each piece in the buffer."""

    @pl.loop(0, buffer.shape[0])
    def one(n: Array) -> None:
        wanted = iota(buffer.shape[1:], 0) == row_of(n) & MIN_PIECE - 1
        row = jnp.where(wanted, buffer[n].astype(jnp.float32), 0.0)
        gathered[pl.ds(n, 1)] = jnp.sum(row, axis=0, keepdims=True)

    return gathered[...]
