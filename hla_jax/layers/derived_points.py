"""Hook points whose values no kernel writes out: attention weights, index scores, and KDA's gates and states.

They are computed only under a hook, from the kernels' inputs. So they need nothing of a backend, of a mesh or
of the cache's tiers.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.hook_runner import HookedRows, HookRunner
from hla_jax.layers.hooks import Hooks
from pallas_kernels.kda import reference
from pallas_kernels.pages import Pool, as_stored, in_float32
from pallas_kernels.select.reference import sort_positions
from pallas_kernels.sequences import sequence_of_rows

_MAX_SCORES = 1 << 24  # in one call of a hook


def show_attention(
    hooks: Hooks,
    batch: ForwardBatch,
    q: Float[Array, "tokens heads key"],
    keys: Float[Array, "tokens all_key_heads key"],
    pool: Pool,
    scale: float,
    selected: Int[Array, "tokens picks"] | None = None,
) -> None:
    """Gives the hooks at `attention_weights` what attention over `pool` computes."""
    arrays = batch.all_heads(q).astype(jnp.float32), in_float32(as_stored(keys, pool.dtype))
    chosen = [] if selected is None else [selected]
    hooks.on_host(_AttentionWeights(scale), [], *map(batch.all_tokens, (*arrays, *chosen)))


def show_index_scores(
    hooks: Hooks, batch: ForwardBatch, q: Array, weights: Array, keys: Array, pool: Pool, tokens_per_key: int
) -> None:
    """Gives the hooks at `index_scores` the scores by which DSA selects."""
    arrays = q.astype(jnp.float32), in_float32(as_stored(keys, pool.dtype)), weights
    hooks.on_host(_IndexScores(tokens_per_key), [], *map(batch.all_tokens, arrays))


def hooked_selection(hooks: Hooks, batch: ForwardBatch, ids: Int[Array, "tokens picks"]) -> Array:
    """Passes `index_ids`. A user's are sorted for the kernels, without repeated or later positions."""
    ids = hooks("index_ids", ids)
    if not hooks.wants("index_ids"):
        return ids
    ids = jnp.sort(ids, axis=1)
    is_new = jnp.diff(ids, axis=1, prepend=-1) > 0
    return sort_positions(ids, is_new & (ids >= 0) & (ids <= batch.positions(len(ids))[:, None]))[0]


def hooked_kda(batch: ForwardBatch, hooks: Hooks) -> Callable[..., tuple[Array, pk.KdaState]]:
    """Returns `batch.gated_kda`, or its unfused form if a value inside it is hooked."""
    if not any(map(hooks.wants, ("log_decay", "beta", "kda_state"))):
        return batch.gated_kda

    def recurrence(
        q: Array, k: Array, v: Array, log_decay: Array, beta: Array, _: Array, states: Array
    ) -> Any:
        gated = hooks.by_head("log_decay", log_decay), hooks.by_head("beta", beta)
        q, k, v, log_decay, beta = map(batch.all_tokens, (q, k, v, *gated))
        inputs, boundaries = (q, k, v, log_decay, beta), batch.all_sequences.boundaries
        results: Any = pk.kda(*inputs, backend=batch.backend, boundaries=boundaries, initial_state=states)
        if hooks.wants("kda_state"):
            whole = list(map(batch.all_heads, (*results, states, *inputs)))
            results = map(batch.own_heads, hooks.on_host(_KdaStates(), whole[:2], boundaries, *whole))
        out, states = results
        return batch.own_tokens(out), states

    return functools.partial(batch.unfused_kda, recurrence)


class _AttentionWeights(NamedTuple):
    scale: float
    field: str = "attention_weights"

    def row_shape(self, q: Array, *_: Array) -> tuple[int, None]:
        return q.shape[1], None

    def answer(self, runner: HookRunner, name: str, *arrays: Any) -> Sequence[Any]:
        (q, all_keys, *selected), xp = arrays, runner.xp
        for block, keys, in_order in _blocks(runner, name, all_keys, q.shape[1]):
            rows, heads, width = (own := q[block.rows]).shape
            by_key_head = own.reshape(rows, keys.shape[1], -1, width)
            scores = in_order(_product(xp, by_key_head, keys.transpose(1, 2, 0)).reshape(rows, heads, -1))
            visible = np.arange(len(keys)) <= block.positions[:, None]
            if selected:  # one more column takes the padding of -1
                picks = np.arange(rows)[:, None], selected[0][block.rows]
                visible &= runner.replace(xp.zeros((rows, len(keys) + 1), bool), picks, True)[:, :-1]
            scores = xp.where(visible[:, None], scores * self.scale, -1e30)
            weights = xp.exp(scores - scores.max(axis=-1, keepdims=True))
            block.call(name, weights / weights.sum(axis=-1, keepdims=True) * visible[:, None])
        return []


class _IndexScores(NamedTuple):
    tokens_per_key: int
    field: str = "index_scores"

    def row_shape(self, *_: Array) -> tuple[None]:
        return (None,)

    def answer(self, runner: HookRunner, name: str, *arrays: Any) -> Sequence[Any]:
        (q, all_keys, weights), xp, group = arrays, runner.xp, self.tokens_per_key
        for block, keys, in_order in _blocks(runner, name, all_keys, q.shape[1]):
            by_head = xp.maximum(_product(xp, q[block.rows], keys.T), 0)
            scores = in_order((weights[block.rows][..., None] * by_head).sum(axis=1)) * q[0].size ** -0.5
            last = (np.arange(len(keys)) // group + 1) * group - 1  # a group's key is in its last token's row
            scores = scores[:, np.minimum(last, len(keys) - 1)]
            block.call(name, xp.where(last <= block.positions[:, None], scores, -np.inf))
        return []


def _product(xp: Any, a: Any, b: Any) -> Any:
    return jnp.matmul(a, b, precision="highest") if xp is jnp else a @ b


def _blocks(
    runner: HookRunner, name: str, all_keys: Any, heads: int
) -> Iterator[tuple[HookedRows, Any, Callable[[Any], Any]]]:
    """Yields blocks of the rows that are wanted, with their prompt's keys so far.

    The third item reorders a last axis of those keys by position in each row's own sequence, since a row of
    `llm.model(ids)` may pack several.
    """
    for prompt in (each for each in runner.prompts if name in each.hooks.functions):
        pieces = prompt.earlier_keys.setdefault(name, [])
        pieces.append(all_keys[prompt.rows].copy())
        if not (wanted := np.flatnonzero(prompt.hooks.wanted(name, prompt.positions))).size:
            continue
        pieces[:] = [keys := runner.xp.concatenate(pieces)]
        first_keys = np.arange(len(keys) - len(prompt.positions), len(keys)) - prompt.positions
        size, stop = max(1, _MAX_SCORES // (heads * len(keys))), 0
        for start in wanted.tolist():
            if start >= stop:
                stop = min(start + size, int(wanted[-1]) + 1)
                yield prompt.part(start, stop), keys, functools.partial(_shifted, first_keys[start:stop])


def _shifted(first_keys: Int[Any, " rows"], scores: Float[Any, "rows *heads keys"]) -> Any:
    if isinstance(first_keys, np.ndarray) and not first_keys.any():
        return scores
    return jax.vmap(lambda row, first: jnp.roll(row, -first, axis=-1))(scores, first_keys)


class _KdaStates(NamedTuple):
    """Runs the recurrence again, token by token, and passes each token's state through the hooks."""

    field: str = "kda_state"

    def row_shape(self, boundaries: Array, out: Array, states: Array, *_: Array) -> tuple[int, ...]:
        return states.shape[1:]

    def answer(self, runner: HookRunner, name: str, *arrays: Any) -> Sequence[Any]:
        boundaries, out, finals, *rest = arrays
        sequence_of, (initial, *inputs) = (
            _sequence_of_rows(boundaries, len(finals), len(out)),
            map(jnp.asarray, rest),
        )
        for prompt in runner.prompts:
            if not (wanted := prompt.hooks.wanted(name, prompt.positions)).any():
                continue
            state, outs = initial[:1], []
            for nth, row in enumerate(range(prompt.rows.start, prompt.rows.stop)):
                own, state = _kda_token(state, initial, inputs, sequence_of, row)
                state = prompt.part(nth, nth + 1).call(name, state) if wanted[nth] else state
                outs.append(own)
            out = runner.replace(out, prompt.rows, runner.xp.stack(outs))
            finals = runner.replace(finals, runner.xp.asarray(sequence_of)[row], state[0])
        return out, finals


def _sequence_of_rows(boundaries: Array, sequences: int, rows: int) -> Int[Array, " rows"]:
    """Returns each row's sequence, from the boundaries of all data-parallel ranks, one after another."""
    ranks = len(boundaries) - sequences
    by_rank = enumerate(boundaries.reshape(ranks, -1))
    return jnp.concatenate(
        [n * sequences // ranks + sequence_of_rows(own, rows // ranks) for n, own in by_rank]
    )


@jax.jit
def _kda_token(state: Array, initial: Array, inputs: list[Array], sequence_of: Array, row: Array) -> Any:
    is_first = (row == 0) | (sequence_of[row] != sequence_of[row - 1])
    before = jnp.where(is_first, initial[sequence_of[row]], state[0])
    out, after = reference.step(before, *(x[row] for x in inputs))
    return out, after[None]
