"""The tokens of one step, and the operators that layers apply to them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

import pallas_kernels as pk
from hla_jax.config import HyperConnections, RotaryConfig
from hla_jax.layers.drafted_rows import GATED_KDA, WINDOWS, DeferredState, StateOperator
from hla_jax.layers.experts import sum_of_experts
from hla_jax.layers.weights import Weight, format_of, operand
from pallas_kernels.attention import partial_attention
from pallas_kernels.cache import cache_rows, rotate_and_cache
from pallas_kernels.cache.reference import rotated_rows
from pallas_kernels.channels import join_channels, split_channels
from pallas_kernels.hyper_connections import Mixing, read_streams, write_streams
from pallas_kernels.kda.gates import with_gates
from pallas_kernels.lookup import look_up
from pallas_kernels.matmul import matmuls
from pallas_kernels.pages import Pool
from pallas_kernels.residual import add_to_sum, gated_sum
from pallas_kernels.routing import Routing, RoutingRule, route


class Projection(NamedTuple):
    """The arguments of `ForwardBatch.linear` after its input."""

    matrix: Weight
    dtype: DTypeLike | None = None
    bias: Weight | None = None


@dataclass
class ForwardBatch:
    """A flat run of tokens from any number of sequences, as in vLLM's continuous batching.

    Layers reach every operator through it. This one is for one device; `MeshBatch` adds the collectives.
    """

    sequences: pk.Sequences
    backend: str
    dtype: DTypeLike
    shared_selection: Int[Array, "tokens top_k"] | None = field(default=None, kw_only=True)
    """The positions that the last shared DSA indexer selected, which later layers attend to as well."""
    deferred: DeferredState | None = field(default=None, kw_only=True)
    """In a step with drafted tokens, it keeps them out of the recurrent state."""

    @classmethod
    def of_rows(cls, used: Int[Array, ""], backend: str, dtype: DTypeLike) -> Self:
        """Makes a batch of one new sequence with `used` rows."""
        whole = pk.Sequences.whole(1, 1)
        return cls(whole._replace(boundaries=whole.boundaries * used), backend, dtype)

    def positions(self, rows: int) -> Int[Array, " rows"]:
        """Returns each row's position in its sequence, or -1 for padding."""
        return self.sequences.locate(rows)[1]

    def linear(
        self,
        x: Float[Array, "tokens *heads inputs"],
        matrix: Weight,
        dtype: DTypeLike | None = None,
        bias: Weight | None = None,
    ) -> Float[Array, "tokens *heads outputs"]:
        """Multiplies by a matrix. The fused operators below do the same, unless a weight is not `fusable`."""
        if bias is not None:
            return self.add_bias(self.linear(x, matrix, jnp.float32), bias, dtype or x.dtype)
        return format_of(matrix).multiply(x, functools.partial(self.matmul, dtype=dtype))

    def linears(self, x: Float[Array, "tokens inputs"], *projections: Projection) -> list[Array]:
        """Applies `linear` with each projection, as one operator."""
        if not (self._fuses_projections and all(format_of(each.matrix).fusable for each in projections)):
            return [self.linear(x, *each) for each in projections]
        dtypes = [each.dtype if each.bias is None else jnp.float32 for each in projections]
        products = matmuls(x, [operand(each.matrix) for each in projections], dtypes, **self._row_options)
        return [
            out if bias is None else self.add_bias(out, bias, dtype or x.dtype)
            for out, (_, dtype, bias) in zip(products, projections, strict=True)
        ]

    def matmul(self, x: Array, matrix: Any, dtype: DTypeLike | None = None) -> Array:
        return pk.matmul(x, matrix, dtype=dtype, **self._row_options)

    def add_bias(self, product: Array, bias: Weight, dtype: DTypeLike) -> Array:
        """Adds a bias to a float32 product, so that the result is rounded to `dtype` only once."""
        flat = product.reshape(len(product), -1)
        row = jnp.broadcast_to(operand(bias), product.shape[1:]).ravel()
        return gated_sum(flat, None, row, dtype=dtype, **self._row_options).reshape(product.shape)

    def split_channels(self, x: Array, at: int) -> tuple[Array, Array]:
        return split_channels(x, at, backend=self.backend)

    def join_channels(self, first: Array, second: Array) -> Array:
        return join_channels(first, second, backend=self.backend)

    def gated_mlp(
        self,
        x: Float[Array, "tokens width"],
        matrices: tuple[Weight, Weight, Weight],
        activation: pk.Activation,
        gate_bias: Weight | None = None,
        up_bias: Weight | None = None,
    ) -> Float[Array, "tokens width"]:
        """Computes `down(activation(gate(x), up(x)))` in float32, from the `matrices` gate, up and down."""
        if gate_bias is None and all(format_of(matrix).fusable for matrix in matrices):
            options = {"activation": activation, "dtype": jnp.float32, **self._row_options}
            return pk.gated_mlp(x, *map(operand, matrices), **options)
        gate, up, down = matrices
        hidden = activation(
            self.linear(x, gate, jnp.float32, gate_bias), self.linear(x, up, jnp.float32, up_bias)
        )
        return self.linear(hidden.astype(x.dtype), down, jnp.float32)

    def route(self, logits: Array, bias: Weight | None, rule: RoutingRule, **given: Array) -> Routing:
        """Chooses and weights each token's experts. `given` may replace the `ranking` or the `experts`."""
        return route(logits, None if bias is None else operand(bias), rule, backend=self.backend, **given)

    def routed_mlp(
        self,
        x: Float[Array, "tokens inner"],
        stacks: tuple[Weight, Weight, Weight],
        ids: Int[Array, "tokens active"],
        weights: Float[Array, "tokens active"],
        activation: pk.Activation,
    ) -> Float[Array, "tokens inner"]:
        """Returns the float32 sum of each token's experts: gated MLPs in `stacks` of gate, up and down."""
        options = {"activation": activation, "dtype": jnp.float32, **self._row_options}
        return sum_of_experts(x, stacks, ids, weights, **options)

    def embed(self, table: Weight, ids: Int[Array, " tokens"]) -> Float[Array, "tokens width"]:
        """Looks up embeddings. An id out of range gives NaN."""
        return look_up(operand(table), ids, dtype=jnp.float32, backend=self.backend)

    def rms_norm(
        self,
        x: Array,
        gain: Weight | None,
        eps: float,
        gain_offset: float = 0.0,
        dtype: DTypeLike | None = None,
    ) -> Array:
        """Applies RMSNorm over the last axis."""
        factors = jnp.ones(x.shape[-1], jnp.float32) if gain is None else operand(gain)
        return self._norm(x, factors, None, eps=eps, gain_offset=gain_offset, dtype=dtype)

    def layer_norm(self, x: Array, gain: Weight, bias: Weight, eps: float) -> Array:
        return self._norm(x, operand(gain), operand(bias), eps=eps)

    def mix_norm(self, sums: Array, count: Array | int, weights: tuple[Weight, ...], eps: float) -> Array:
        score_gain, score_weight, gain = map(operand, weights)
        options = {"eps": eps, "dtype": self.dtype, **self._row_options}
        return pk.mix_norm(sums, count, score_gain, score_weight, gain, **options)

    def gated_sum(self, x: Array, gate: Array | None, base: Array | None = None) -> Array:
        """Computes `base + x * sigmoid(gate)` in the dtype of `x`. The gate or the base may be left out."""
        return gated_sum(x, gate, base, **self._row_options)

    def add_to_sum(self, sums: Array, index: Array | int, x: Array) -> Array:
        """Adds a sublayer's output `x` to `sums[index]` of the residual stream."""
        return add_to_sum(sums, index, x, **self._row_options)

    def read_streams(
        self, streams: Array, logits: Array, scales: Weight, bias: Weight, config: HyperConnections
    ) -> tuple[Float[Array, "tokens width"], Mixing]:
        options: dict[str, Any] = {"eps": config.eps, "iterations": config.iterations}
        return read_streams(streams, logits, operand(scales), operand(bias), backend=self.backend, **options)

    def write_streams(self, streams: Array, out: Array, mixing: Mixing) -> Array:
        return write_streams(streams, out, mixing, backend=self.backend)

    def gated_kda(
        self, inputs: pk.KdaInputs, weights: pk.KdaWeights, state: pk.KdaState, **options: Any
    ) -> tuple[Float[Array, "tokens heads value"], pk.KdaState]:
        return self._advance(GATED_KDA, inputs, weights, state, **options)

    def unfused_kda(
        self,
        recurrence: Callable[..., tuple[Array, Array]],
        inputs: pk.KdaInputs,
        weights: pk.KdaWeights,
        state: pk.KdaState,
        **options: Any,
    ) -> tuple[Float[Array, "tokens heads value"], pk.KdaState]:
        """Runs `gated_kda` around another implementation of the recurrence. See `gates.with_gates`."""
        return with_gates(recurrence, inputs, weights, state, self.sequences, **options)

    def windows(self, x: Array, history: Array) -> tuple[list[Array], Array]:
        """Returns the inputs of a causal convolution, and its advanced history. See `Sequences.windows`."""
        return self._advance(WINDOWS, x, None, history)

    def paged_attention(
        self,
        q: Float[Array, "tokens heads key"],
        rows: Float[Array, "tokens key_heads width"],
        pool: Pool,
        **options: Any,
    ) -> tuple[Float[Array, "tokens heads value"], Pool]:
        """Appends the tokens' `rows` to the KV cache, and attends over it with the options of `attention`."""
        pool = self.write_rows(pool, padded_to_pool(rows, pool))
        return self.attention(q, pool, **options), pool

    def rotary_attention(
        self, q: Array, k: Array, v: Array, pool: Pool, rotary: RotaryConfig, scale: float
    ) -> tuple[Float[Array, "tokens heads width"], Pool]:
        """Runs `paged_attention` after RoPE, on rows that are a key followed by its value."""
        arrays, width = (q, k, v, jnp.array(rotary.frequencies, jnp.float32)), k.shape[-1]
        options: dict[str, Any] = {"scale": scale, "values": (width, 2 * width)}
        if not self._holds_all_rows(pool):
            q, rows = rotated_rows(*arrays, self.sequences, scale=rotary.scale)
            return self.paged_attention(q, rows, pool, **options)
        q, pool = rotate_and_cache(*arrays, pool, self.sequences, scale=rotary.scale, backend=self.backend)
        return self.attention(q, pool, **options), pool

    def attention(self, q: Array, pool: Pool, block: int = 1, **options: Any) -> Array:
        """As `pallas_kernels.attention`, but `selected` always lists tokens, which fill whole `block`s."""
        if block > 1:
            options["selected"] = options["selected"][:, ::block] // block
        return pk.attention(q, pool, self.sequences, block=block, backend=self.backend, **options)

    def partial_attention(self, q: Array, pool: Pool, **options: Any) -> tuple[Array, Array]:
        """Also returns the logarithm of each softmax's denominator, so that results can be merged."""
        return partial_attention(q, pool, self.sequences, every=1, backend=self.backend, **options)

    def write_rows(self, pool: Pool, rows: Array, pooling: pk.Pooling | None = None) -> Pool:
        return cache_rows(pool, rows, self.sequences, pooling, backend=self.backend)

    def select(self, q: Array, weights: Array, keys: Pool, top_k: int, pooling: pk.Pooling) -> Array:
        """Returns the rows of `keys` with each token's highest DSA scores."""
        return pk.select(q, weights, keys, self.sequences, top_k=top_k, pooling=pooling, backend=self.backend)

    def project_and_select(
        self, x: Array, projection: Weight, weights: Array, keys: Pool, top_k: int, pooling: pk.Pooling
    ) -> tuple[Array, Array]:
        """Runs `select` with the queries `linear(x, projection)`, and returns those too."""
        if self._fuses_selection and format_of(projection).fusable:
            arrays = x, operand(projection), weights, keys, self.sequences
            return pk.project_and_select(*arrays, top_k=top_k, pooling=pooling, backend=self.backend)
        q = lax.stop_gradient(self.linear(x, projection)).reshape(*weights.shape, -1)
        return self.select(q, weights, keys, top_k, pooling), q

    # On a mesh, each device may have only some of the step's tokens, heads and cached rows.

    def own_tokens(self, x: Array) -> Array:
        """Takes the rows that this device computes from an array with all the step's rows."""
        return x

    def all_tokens(self, x: Array) -> Array:
        """Gathers every device's rows."""
        return x

    def all_heads(self, x: Float[Array, "tokens heads width"]) -> Array:
        return x

    def own_heads(self, x: Float[Array, "tokens heads width"]) -> Array:
        return x

    @property
    def all_sequences(self) -> pk.Sequences:
        """The sequences of the whole step, not only of this device's rows."""
        return self.sequences

    @property
    def token_shards(self) -> int:
        """The number of devices that share out the step's tokens."""
        return 1

    @property
    def page_shards(self) -> int:
        """The number of devices over which each page is spread."""
        return 1

    def max_over_page_shards(self, x: Array) -> Array:
        return x

    def join_page_shards(self, x: Float[Array, "pages own_rows width"]) -> Float[Array, "pages rows width"]:
        """Gathers every device's rows of some pages, in the order of their positions."""
        return x

    def with_sequences(self, sequences: pk.Sequences, rows: int | None = None) -> "ForwardBatch":
        """Makes a batch of other sequences, over the step's rows or over `rows` that every device has."""
        return ForwardBatch(sequences, self.backend, self.dtype)

    def _advance(self, operator: StateOperator, inputs: Any, weights: Any, state: Any, **options: Any) -> Any:
        """Runs an operator with recurrent state on all the step's tokens."""
        if self.deferred:
            return self.deferred.run(operator, inputs, weights, state, **options)
        return operator.run(inputs, weights, state, self.all_sequences, backend=self.backend, **options)

    def _holds_all_rows(self, pool: Any) -> bool:
        """Whether this device has every cached row of its heads in the pool."""
        return self.page_shards == 1

    @property
    def _fuses_projections(self) -> bool:
        return True

    @property
    def _fuses_selection(self) -> bool:
        return True

    @property
    def _row_options(self) -> dict[str, Any]:
        return {"rows": self.sequences.boundaries[-1], "backend": self.backend}

    def _norm(self, x: Array, gain: Array, bias: Array | None, **options: Any) -> Array:
        flat = x.reshape(-1, x.shape[-1])
        rows = self.sequences.boundaries[-1] * (len(flat) // len(x))
        return pk.norm(flat, gain, bias, rows=rows, backend=self.backend, **options).reshape(x.shape)


def padded_to_pool(rows: Array, pool: Any) -> Array:
    """Pads rows to the width of their pool, which may be wider on a TPU. See `CacheSpec.lanes`."""
    return jnp.pad(rows, [(0, 0), (0, 0), (0, pool.shape[-1] - rows.shape[-1])])
