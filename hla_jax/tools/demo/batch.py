"""Operators that train quickly on one short sequence. The layers are the engine's own."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.layers.batch import ForwardBatch
from hla_jax.layers.weights import Weight, expert_operands
from hla_jax.training import distillation
from pallas_kernels.kda import gates

_CHUNK = 16  # at a log-decay of -5, the decay over a chunk still fits float32
_MASKED = -1e30


class EinsumBatch(ForwardBatch):
    def matmul(self, x: Array, matrix: Any, dtype: DTypeLike | None = None) -> Array:
        return jnp.einsum("...i,oi->...o" if matrix.ndim == 2 else "thi,hoi->tho", x, matrix)

    @property
    def _fuses_projections(self) -> bool:
        return False


class TowerBatch(EinsumBatch):
    def attention(self, q: Array, pool: Any, block: int = 1, **options: Any) -> Array:
        keys, values = jnp.split(pool[0], 2, axis=-1)
        real = jnp.arange(len(q)) < self.sequences.boundaries[-1]
        scores = jnp.where(real, jnp.einsum("qhk,shk->hqs", q, keys) * options["scale"], _MASKED)
        return jnp.einsum("hqs,shv->qhv", jax.nn.softmax(scores), values)


@dataclasses.dataclass
class TextBatch(EinsumBatch):
    """Only the tokens at `rows` select and attend, so attention must be in the last layer."""

    rows: Int[Array, " answers"]
    sparse: bool

    def index_scores(self, q: Array, weights: Array, keys: Array) -> Float[Array, "answers tokens"]:
        scores = distillation.index_scores(q[self.rows], weights[self.rows], keys)
        return jnp.where(self._causal_mask(len(q)), scores, _MASKED)

    def attention_scores(
        self, q: Array, kv_rows: Array, scale: float
    ) -> Float[Array, "answers heads tokens"]:
        return jnp.where(self._causal_mask(len(q))[:, None], q[self.rows] @ kv_rows[:, 0].T * scale, _MASKED)

    def gated_kda(self, inputs: Any, weights: Any, state: Any, **options: Any) -> tuple[Array, pk.KdaState]:
        return gates.with_gates(_chunked_kda, inputs, weights, state, _StatelessSequence(), **options)

    def write_rows(self, pool: Any, rows: Array, pooling: pk.Pooling | None = None) -> Array:
        return rows[None]

    def project_and_select(
        self, x: Array, projection: Weight, weights: Array, keys: Any, top_k: int, pooling: pk.Pooling
    ) -> tuple[Array, Array]:
        """The queries keep their gradient, for the indexer's loss."""
        q = self.linear(x, projection).reshape(*weights.shape, -1)
        best = lax.top_k(lax.stop_gradient(self.index_scores(q, weights, keys[0])), min(top_k, len(x)))[1]
        return self._scatter_rows(best, len(x)), q

    def attention(self, q: Array, pool: Any, block: int = 1, **options: Any) -> Array:
        scores = self.attention_scores(q, pool[0], options["scale"])
        if self.sparse:
            answers = jnp.arange(len(self.rows))[:, None]
            selected = jnp.zeros(scores[:, 0].shape, bool)
            selected = selected.at[answers, options["selected"][self.rows]].set(True)
            scores = jnp.where(selected[:, None], scores, _MASKED)
        out = jax.nn.softmax(scores) @ pool[0, :, 0, slice(*options["values"])]
        return self._scatter_rows(out, len(q))

    def routed_mlp(
        self, x: Array, stacks: Any, ids: Array, weights: Array, activation: pk.Activation
    ) -> Array:
        """Runs every expert on every token."""
        gate, up, down = expert_operands(stacks)
        hidden = activation(jnp.einsum("ti,ehi->teh", x, gate), jnp.einsum("ti,ehi->teh", x, up))
        by_expert = (weights[..., None] * (ids[..., None] == jnp.arange(len(gate)))).sum(axis=1)
        return jnp.einsum("teh,eoh->to", hidden * by_expert[..., None], down)

    def _causal_mask(self, tokens: int) -> Array:
        return jnp.arange(tokens) <= self.rows[:, None]

    def _scatter_rows(self, answers: Array, tokens: int) -> Array:
        return jnp.zeros((tokens, *answers.shape[1:]), answers.dtype).at[self.rows].set(answers)


class _StatelessSequence:
    """One sequence with no past, whose state is not kept."""

    boundaries = property(lambda self: jnp.array([0, 2**30]))

    def load(self, pool: Any) -> Array:
        return pool

    def save(self, pool: Any, states: Array) -> Array:
        return pool

    def windows(self, x: Array, history: Array) -> tuple[list[Array], Array]:
        joined = jnp.concatenate([history[0], x])
        return [joined[tap : tap + len(x)] for tap in range(history.shape[1] + 1)], history


@jax.custom_jvp
def _inverse(overlaps: Array) -> Array:
    """Inverts I + `overlaps` by block substitution, since two batched LAPACK calls at once can deadlock."""
    distance_bits = jnp.arange(_CHUNK)[:, None] ^ jnp.arange(_CHUNK)
    inverse = jnp.eye(_CHUNK) - overlaps * (distance_bits == 1)
    for level in range(1, _CHUNK.bit_length() - 1):
        inverse -= inverse @ (overlaps * (distance_bits >> level == 1)) @ inverse
    return inverse


_inverse.defjvps(lambda change, inverse, _: -inverse @ change @ inverse)


def _chunked_kda(*arrays: Array) -> tuple[Array, Array]:
    """Runs chunkwise KDA, for a bounded decay. Work that needs no state is batched over all chunks."""
    *by_token, beta, _, states = arrays
    q, k, v, log_decay, beta = (
        x.reshape(-1, _CHUNK, *x.shape[1:]).swapaxes(1, 2) for x in (*by_token, beta[..., None])
    )
    cumulative = jnp.tri(_CHUNK) @ log_decay
    decayed, scaled_k = jnp.exp(cumulative), (k * jnp.exp(-cumulative)).mT
    q, w, chunk_decay = q * decayed, beta * k * decayed, decayed[:, :, -1, :, None]
    inverse = _inverse(jnp.tril(w @ scaled_k, -1))
    recall, values = inverse @ w, inverse @ (beta * v)

    def chunk(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        recall, values, keys, decay = inputs
        updates = values - recall @ state
        return decay * state + keys @ updates, (state, updates)

    before, updates = lax.scan(chunk, states[0], (recall, values, chunk_decay * scaled_k, chunk_decay))[1]
    return (q @ before + jnp.tril(q @ scaled_k) @ updates).swapaxes(1, 2).reshape(by_token[2].shape), states
