"""The operators in forms that train quickly on one short sequence. The layers are the engine's own."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Int

import pallas_kernels as pk
from hla_jax.layers.step import Step
from hla_jax.layers.weights import stored
from pallas_kernels.kda import gates

_CHUNK = 16  # at a log-decay of -5, a factor of so many tokens still fits float32
_HIDDEN = -1e30


class _Plain(Step):
    def project(
        self, x: Array, matrix: nnx.Param, dtype: DTypeLike | None = None, bias: nnx.Param | None = None
    ) -> Array:
        return jnp.einsum("...i,oi->...o" if stored(matrix).ndim == 2 else "thi,hoi->tho", x, stored(matrix))


class TowerStep(_Plain):
    def attention(self, q: Array, pool: Array, **options: Any) -> Array:
        keys, values = jnp.split(pool[0], 2, axis=-1)
        real = jnp.arange(len(q)) < self.sequences.boundaries[-1]
        scores = jnp.where(real, jnp.einsum("qhk,shk->hqs", q, keys) * options["scale"], _HIDDEN)
        return jnp.einsum("hqs,shv->qhv", jax.nn.softmax(scores), values)


@dataclasses.dataclass(frozen=True)
class TextStep(_Plain):
    """Only `rows` select and attend, so attention must be the last layer."""

    rows: Int[Array, " answers"]
    sparse: bool
    seen: dict[str, Array] = dataclasses.field(default_factory=dict)
    """What the losses need from inside the layers."""

    def gated_kda(self, *arrays: Any, **options: Any) -> tuple[Array, pk.KdaState]:
        inputs, weights, state = arrays
        rate = jnp.exp(weights.log_rate)[:, None]
        self.seen[f"decay {len(self.seen)}"] = rate * (inputs.decay + weights.decay_bias)
        return gates.around(_in_chunks, inputs, weights, state, _Fresh(), **options)

    def write_rows(self, pool: Array, rows: Array, pooling: pk.Pooling | None = None) -> Array:
        return rows[None]

    def select(
        self, x: Array, projection: nnx.Param, weights: Array, keys: Array, top_k: int, pooling: pk.Pooling
    ) -> tuple[Array, Array]:
        q = self.project(x[self.rows], projection).reshape(len(self.rows), weights.shape[1], -1)
        scores = (weights[self.rows, :, None] * jax.nn.relu(q @ keys[0].T)).sum(axis=1) * q[0].size ** -0.5
        scores = self.seen["index"] = jnp.where(self._visible(len(x)), scores, _HIDDEN)
        self.seen.update(queries=q, weights=weights[self.rows], keys=keys[0])
        if not self.sparse:
            return scores, x
        best = lax.top_k(lax.stop_gradient(scores), top_k)[1]
        return jnp.zeros(scores.shape, bool).at[jnp.arange(len(best))[:, None], best].set(True), x

    def attention(self, q: Array, pool: Array, **options: Any) -> Array:
        latents = pool[0, :, 0]
        scores = jnp.where(
            self._visible(len(q))[:, None], q[self.rows] @ latents.T * options["scale"], _HIDDEN
        )
        self.seen["attention"] = jax.nn.log_softmax(scores)
        shares = jnp.exp(self.seen["attention"])
        if self.sparse:
            shares = jax.nn.softmax(jnp.where(options["selected"][:, None], scores, _HIDDEN))
        return shares @ latents[:, slice(*options["values"])]

    def routed_mlp(
        self, x: Array, stacks: list[Any], ids: Array, shares: Array, activation: pk.Activation
    ) -> Array:
        """Every expert takes every token."""
        gate, up, down = stacks
        hidden = activation(jnp.einsum("ti,ehi->teh", x, gate), jnp.einsum("ti,ehi->teh", x, up))
        by_expert = (shares[..., None] * (ids[..., None] == jnp.arange(len(gate)))).sum(axis=1)
        return jnp.einsum("teh,eoh->to", hidden * by_expert[..., None], down)

    def _visible(self, tokens: int) -> Array:
        return jnp.arange(tokens) <= self.rows[:, None]


class _Fresh:
    """One sequence with no past, whose state is not kept."""

    boundaries = property(lambda self: jnp.array([0, 2**30]))

    def load(self, pool: Array) -> Array:
        return pool

    def save(self, pool: Array, states: Array) -> Array:
        return pool

    def windows(self, x: Array, history: Array) -> tuple[list[Array], Array]:
        joined = jnp.concatenate([history[0], x])
        return [joined[tap : tap + len(x)] for tap in range(history.shape[1] + 1)], history


@jax.custom_jvp
def _inverse(overlaps: Array) -> Array:
    """Of 1 + `overlaps`, by block substitution. Two batched calls of LAPACK at once can deadlock."""
    parted = jnp.arange(_CHUNK)[:, None] ^ jnp.arange(_CHUNK)
    inverse = jnp.eye(_CHUNK) - overlaps * (parted == 1)
    for level in range(1, _CHUNK.bit_length() - 1):
        inverse -= inverse @ (overlaps * (parted >> level == 1)) @ inverse
    return inverse


_inverse.defjvps(lambda change, inverse, _: -inverse @ change @ inverse)


def _in_chunks(*arrays: Array) -> tuple[Array, Array]:
    """KDA's recurrence, for a bounded decay. All that needs no state is done for every chunk at once."""
    *by_token, beta, _, states = arrays
    q, k, v, log_decay, beta = (
        x.reshape(-1, _CHUNK, *x.shape[1:]).swapaxes(1, 2) for x in (*by_token, beta[..., None])
    )
    since_start = jnp.tri(_CHUNK) @ log_decay
    shrunk, grown = jnp.exp(since_start), (k * jnp.exp(-since_start)).mT
    q, writers, whole = q * shrunk, beta * k * shrunk, shrunk[:, :, -1, :, None]
    inverse = _inverse(jnp.tril(writers @ grown, -1))
    recall, values = inverse @ writers, inverse @ (beta * v)

    def chunk(state: Array, inputs: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array]]:
        recall, values, keys, decay = inputs
        updates = values - recall @ state
        return decay * state + keys @ updates, (state, updates)

    before, updates = lax.scan(chunk, states[0], (recall, values, whole * grown, whole))[1]
    return (q @ before + jnp.tril(q @ grown) @ updates).swapaxes(1, 2).reshape(by_token[2].shape), states
