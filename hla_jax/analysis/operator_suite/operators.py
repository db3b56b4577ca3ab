"""Calls of each operator at a model's widths, with their FLOPs and memory traffic.

Arrays are described first, so that a call can be compiled at any size without allocating them.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as pk
from hla_jax.config import AttentionResiduals, KdaConfig, LatentAttentionConfig, MoeConfig
from hla_jax.families import presets
from hla_jax.families.release import Release
from pallas_kernels.backends import row_multiple
from pallas_kernels.matmul.formats import MXFP4_GROUP, scale_shape

MODELS = {"Kimi K3.1 Pro": presets.k31_cut, "GLM-5.3-Flash": presets.glm_cut}
PAGE_SIZE, BLOCK, RESIDUAL_SOURCES = 64, 64, 9
_PERIOD = 1_000_003  # large arrays repeat this many values, which is far quicker than drawing each


@dataclasses.dataclass(frozen=True)
class Drawn:
    """An array of values that are uniform between `low` and `high`."""

    shape: tuple[int, ...]
    dtype: Any
    low: float = -1
    high: float = 1
    scaled: pk.ScaledDtype | None = None
    """With it, the array holds the bytes of scaled rows of such values."""

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        if self.scaled:
            rows = min(math.prod(self.shape[:-1]), _PERIOD // self.scaled.width), self.scaled.width
            return np.resize(self.scaled.encode(rng.uniform(self.low, self.high, rows)), self.shape)
        values = rng.uniform(self.low, self.high, min(math.prod(self.shape), _PERIOD))
        return np.resize(values.astype(self.dtype), self.shape)


@dataclasses.dataclass(frozen=True)
class Batch:
    """A step in which each sequence has `new` tokens, and a `context` that includes them."""

    sequences: int
    new: int
    context: int

    @property
    def tokens(self) -> int:
        return self.sequences * self.new

    @property
    def pages(self) -> int:
        return self.sequences * -(-self.context // PAGE_SIZE)

    @property
    def visible(self) -> np.ndarray:
        """How many positions each token sees."""
        return np.tile(np.arange(self.context - self.new, self.context) + 1, self.sequences)

    def layout(self) -> pk.Sequences:
        table = np.random.default_rng(0).permutation(self.pages).reshape(self.sequences, -1)
        each = np.arange(self.sequences + 1)
        fields = each * self.new, np.full(self.sequences, self.context - self.new), each[:-1], table
        return pk.Sequences._make(field.astype(np.int32) for field in fields)

    def picks(self, count: int, block: int = 1) -> np.ndarray:
        """Draws a pick from each of `count` equal ranges of the positions that a token sees."""
        blocks = -(-self.visible[:, None] // block)
        edges = np.arange(count + 1) * np.maximum(blocks, count) // count
        chosen = np.random.default_rng(1).integers(edges[:, :-1], edges[:, 1:])
        return np.where(chosen < blocks, chosen, -1).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Call:
    name: str
    function: Callable[..., Any]  # takes the arguments and `backend`
    arguments: tuple[Any, ...]
    operations: float  # twice the multiply-adds of the definition
    traffic: float  # bytes of the arguments that it must read, and of its results
    state: int | None = None  # the argument that the engine donates, and the second result replaces

    @property
    def argument_bytes(self) -> int:
        return _bytes(self.arguments)

    def shapes(self) -> Any:
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), self.arguments)

    def arrays(self) -> Any:
        rng = np.random.default_rng(0)
        return jax.tree.map(lambda leaf: leaf.draw(rng) if isinstance(leaf, Drawn) else leaf, self.arguments)


def _bytes(*trees: Any) -> int:
    return sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in jax.tree.leaves(trees))


def with_options(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return lambda *arrays, backend: function(*arrays, backend=backend, **options)


def packed_kda(*arrays: Any, backend: str) -> Any:
    q, k, v, decay, beta, boundaries, states = arrays
    return pk.kda(q, k, v, decay, beta, backend, boundaries=boundaries, initial_state=states)


def calls(release: Release, batch: Batch, dtype: Any, platform: str = "") -> Iterator[Call]:
    """Yields the calls of a model whose first layer has KDA, and whose last has sparse MLA and an MoE."""
    config = release.config
    kda = cast(KdaConfig, config.layers[0].mixer)
    attention = cast(LatentAttentionConfig, config.layers[-1].mixer)
    moe = cast(MoeConfig, config.layers[-1].feed_forward)
    yield from _kda(kda, batch, dtype)
    yield from attention_calls(attention, batch, dtype, platform or jax.default_backend())
    yield from _products(release, moe, kda.heads * kda.key_width, batch, dtype)
    x, gain = Drawn((batch.tokens, config.width), np.float32), Drawn((config.width,), jnp.bfloat16)
    norm = with_options(pk.norm, eps=config.eps)
    yield Call("norm", norm, (x, gain), 4 * math.prod(x.shape), _bytes(x, x, gain))
    if isinstance(config.residuals, AttentionResiduals):
        sources = Drawn((RESIDUAL_SOURCES, *x.shape), np.float32)
        probe = dataclasses.replace(gain, low=-0.03, high=0.03)
        arguments = sources, np.int32(RESIDUAL_SOURCES), gain, probe, gain
        mix_norm = with_options(pk.mix_norm, eps=config.eps)
        yield Call("mix_norm", mix_norm, arguments, 6 * math.prod(sources.shape), _bytes(arguments, x))


def _kda(config: KdaConfig, batch: Batch, dtype: Any) -> Iterator[Call]:
    heads, width, unit = config.heads, config.key_width, (3 / config.key_width) ** 0.5
    rows, layout = Drawn((batch.tokens, heads, width), dtype, -unit, unit), batch.layout()
    decay, beta = Drawn(rows.shape, np.float32, -1, 0), Drawn((batch.tokens, heads), np.float32, 0, 1)
    states = Drawn((batch.sequences, heads, width, width), np.float32)
    operations = 6 * batch.tokens * heads * width**2

    arguments: tuple[Any, ...] = rows, rows, rows, decay, beta, layout.boundaries, states
    yield Call("kda", packed_kda, arguments, operations, _bytes(arguments, rows, states), state=6)
    rows, decay = Drawn(rows.shape, dtype), Drawn(rows.shape, np.float32, -6, 1)
    shapes = (config.taps, heads, 3 * width), (heads,), (heads, width), (width,)
    conv_state = Drawn((batch.sequences, config.taps - 1, heads, 3 * width), np.float32)
    state = pk.KdaState._make((states, conv_state))
    inputs = pk.KdaInputs._make((rows, rows, rows, decay, beta, rows))
    arguments = inputs, pk.KdaWeights._make(Drawn(shape, np.float32) for shape in shapes), state, layout
    gated = with_options(pk.gated_kda, lower_bound=config.lower_bound, eps=1e-5)
    yield Call("gated_kda", gated, arguments, operations, _bytes(arguments, rows, state), state=2)


def attention_calls(
    config: LatentAttentionConfig, batch: Batch, dtype: Any, platform: str, codes: Any = None
) -> Iterator[Call]:
    """Yields the calls that read the KV cache. With `codes`, it has scaled rows of that 8-bit dtype."""
    index, rank, layout, visible = config.indexer, config.query_rank, batch.layout(), batch.visible
    assert index and rank
    # On a CPU, the engine stores a BF16 cache as uint16.
    stored = np.uint16 if dtype == jnp.bfloat16 and platform == "cpu" else dtype
    lanes = row_multiple(platform)

    def pool_of(*shape: int, split: int = 0) -> Any:
        if codes is None:
            bounds = (0x3C00, 0x3F80) if stored == np.uint16 else (-1, 1)
            return Drawn((batch.pages, *shape[:-1], shape[-1] + -shape[-1] % lanes), stored, *bounds)
        scaled = pk.ScaledDtype(codes, shape[-1], split).padded_to(lanes)
        return pk.ScaledPool(
            Drawn((batch.pages, *shape[:-1], scaled.row_bytes), codes, scaled=scaled), scaled
        )

    pooling = pk.Pooling(index.pool.tokens if index.pool else 1, PAGE_SIZE)
    keys = pool_of(pooling.rows_per_page, index.head_width)
    weights = Drawn((batch.tokens, index.heads), np.float32)
    x, projection = Drawn((batch.tokens, rank), dtype), _weight("", (index.heads * index.head_width, rank))
    scoring = 2 * index.heads * index.head_width * (visible // pooling.tokens).sum()
    yield Call(
        "project_and_select",
        with_options(pk.project_and_select, top_k=index.top_k // pooling.tokens, pooling=pooling),
        (x, projection, weights, keys, layout),
        scoring + 2 * batch.tokens * math.prod(projection.shape),
        _bytes(x, projection, weights, keys) + 4 * batch.tokens * index.top_k // pooling.tokens,
    )

    row = config.latent_rank + config.shared_key_width
    q = Drawn((batch.tokens, config.heads, row), dtype)
    pool = pool_of(PAGE_SIZE, 1, row, split=config.latent_rank)
    options: dict[str, Any] = {"scale": row**-0.5, "values": (0, config.latent_rank)}

    def cost(rows: np.ndarray) -> tuple[float, float]:
        """Returns FLOPs and bytes. A row that several tokens read counts once."""
        read = min(_bytes(pool), rows.sum() * row * np.dtype(stored if codes is None else codes).itemsize)
        traffic = read + _bytes(q) * (1 + config.latent_rank / row)
        return 2.0 * config.heads * (row + config.latent_rank) * rows.sum(), traffic

    for name, block, count in ("token", 1, index.most_selected), ("block", BLOCK, -(-index.top_k // BLOCK)):

        def sparse(*arrays: Any, backend: str, block: int = block) -> Any:
            return pk.attention(*arrays[:3], selected=arrays[3], block=block, backend=backend, **options)

        arguments = q, pool, layout, batch.picks(count, block)
        yield Call(f"attention, {name}s", sparse, arguments, *cost(np.minimum(visible, count * block)))
    yield Call("attention, dense", with_options(pk.attention, **options), (q, pool, layout), *cost(visible))
    if batch.new == 1 and not index.pool:
        index_q = Drawn((batch.tokens, index.heads, index.head_width), dtype)
        operations, traffic = cost(np.minimum(visible, index.top_k))
        fused = with_options(pk.select_and_attend, top_k=index.top_k, **options)
        inputs = index_q, weights, keys, q, pool, layout
        traffic += _bytes(index_q, weights, keys)
        yield Call("select_and_attend", fused, inputs, operations + scoring, traffic)


def _weight(kind: str, shape: tuple[int, ...]) -> Any:
    """Describes weights scaled so that a product is about as large as its input."""
    *outer, inputs = shape
    parts: Any
    if kind == "mxfp4":
        exponent = 127 - round(math.log2(9 * inputs) / 2)
        scale = Drawn((*outer, inputs // MXFP4_GROUP), np.uint8, exponent - 1, exponent + 2)
        parts = Drawn((*outer, inputs // 2), np.uint8, 0, 256), scale
        return pk.Mxfp4(*parts)
    if kind == "fp8":
        most = 0.02 * inputs**-0.5
        parts = Drawn(shape, np.uint8, 0, 127), Drawn(scale_shape(shape, (128, 128)), np.float32, -most, most)
        return pk.Fp8(*parts)
    return Drawn(shape, jnp.bfloat16, -((3 / inputs) ** 0.5), (3 / inputs) ** 0.5)


def _products(release: Release, moe: MoeConfig, outputs: int, batch: Batch, dtype: Any) -> Iterator[Call]:
    tokens, width = batch.tokens, release.config.width
    x, matrix = Drawn((tokens, width), dtype), _weight("", (outputs, width))
    traffic: float = _bytes(x, matrix, Drawn((tokens, outputs), dtype))
    yield Call("matmul", with_options(pk.matmul), (x, matrix), 2 * tokens * outputs * width, traffic)

    inputs, hidden = moe.latent_width or width, moe.expert.width
    kind = "mxfp4" if moe.mxfp4 else "fp8" if release.fp8 else ""
    stacks = [_weight(kind, (moe.experts, *sides)) for sides in [(hidden, inputs)] * 2 + [(inputs, hidden)]]
    scores = np.random.default_rng(2).random((tokens, moe.experts))
    experts = np.argsort(scores)[:, : moe.active].astype(np.int32)
    x, shares = Drawn((tokens, inputs), dtype), Drawn(experts.shape, np.float32, 0, 2 / moe.active)
    mlp = with_options(pk.routed_mlp, activation=moe.expert.activation)
    traffic = _bytes(x, x) + _bytes(stacks) * len(np.unique(experts)) / moe.experts
    yield Call("routed_mlp", mlp, (x, *stacks, experts, shares), 6 * experts.size * inputs * hidden, traffic)
