"""The operators' own backward passes, against JAX's derivatives of their references."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.attention import partial_attention
from pallas_kernels.matmul import matmuls, xla

from support.operators import (
    NATIVE,
    as_bfloat16,
    edges,
    gradients_close,
    needs_native,
    normal,
    paged,
    small_integers,
    trees_close,
)

_SLOW = pytest.mark.slow
fast_backends = pytest.mark.parametrize("backend", [pytest.param("xla", marks=_SLOW), *NATIVE])


def with_nan_from(row, x):
    x[row:] = np.nan
    return x


def attention_case(rng, contexts=(9, 0, 7), new=(5, 0, 7), key_heads=2, picks=0, every=1, causal=True):
    """Keys and values overlap, as in MLA. The last rows are padding, and unused pages hold NaN."""
    pool, sequences = paged(rng, [normal(rng, n, key_heads, 21) for n in contexts], new, 8)
    q = with_nan_from(sum(new), normal(rng, sum(new) + 3, 4, 19))
    selected = rng.integers(-1, max(contexts), (len(q), picks), np.int32) if picks else None
    options = {"scale": 0.3, "values": (3, 21), "selected": selected}

    def attend(backend, q, pool):
        q = jnp.where(np.arange(len(q))[:, None, None] < sum(new), q, 0) if backend == "reference" else q
        if not causal:
            return pk.attention(q, pool, sequences, causal=False, backend=backend, **options)
        out, lse = partial_attention(q, pool, sequences, every=every, backend=backend, **options)
        return out, jnp.where(lse < -1e29, 0, lse)

    return attend, (q, pool)


def kda_case(rng, lengths=(3, 0, 18), key=5, value=6):
    rows, heads = sum(lengths) + 2, 2
    q, k, decay = (normal(rng, rows, heads, key) / key**0.5 for _ in range(3))
    decay = np.where(rng.random(decay.shape) < 0.02, -np.inf, -(decay**2))
    arrays = q, k, normal(rng, rows, heads, value), decay, rng.random((rows, heads), np.float32)

    def recur(backend, *arrays):
        return pk.kda(*arrays[:5], backend, boundaries=edges(lengths), initial_state=arrays[5])

    return recur, (*arrays, normal(rng, len(lengths), heads, key, value))


def gated_kda_case(rng):
    """The first sequence has a past, and the other slots hold NaN."""
    shapes = (1, 4), (1, 4), (2, 3), (2, 1), (2,), (2, 3)
    inputs = pk.KdaInputs(*(with_nan_from(20, normal(rng, 22, *shape)) for shape in shapes))
    weights = pk.KdaWeights(normal(rng, 3, 1, 14), normal(rng, 2), normal(rng, 2, 1), normal(rng, 3))
    state = pk.KdaState(with_nan_from(1, normal(rng, 3, 2, 4, 3)), with_nan_from(1, normal(rng, 3, 2, 1, 14)))
    sequences = pk.Sequences(edges([2, 0, 18]), np.array([5, 0, 0]), np.array([0, 2, 1]), np.zeros((3, 1)))

    def layer(backend, *arrays):
        out, state = pk.gated_kda(*arrays, sequences, lower_bound=-5.0, eps=1e-2, backend=backend)
        return out, state.recurrent[:2], state.history[:2]

    return layer, (inputs, weights, state)


def mlp_weights(rng, *stack):
    return tuple(normal(rng, *stack, *shape) / 3 for shape in ((7, 6), (7, 6), (6, 7)))


def experts_case(rng, tokens=60):
    """Expert 0 has several tiles, and expert 3 has no token."""
    experts = np.stack([np.zeros(tokens, int), rng.integers(-1, 3, tokens)], axis=1)
    options = {"activation": pk.Activation(2.0, 3.0), "rows": tokens - 2}

    def route(backend, x, stacks, shares):
        return pk.routed_mlp(x, *stacks, experts, shares, backend=backend, **options)

    x = with_nan_from(tokens - 2, normal(rng, tokens, 6))
    return route, (x, mlp_weights(rng, 4), normal(rng, tokens, 2))


def products_case(rng):
    def multiply(backend, x, mlp, stack):
        hidden = pk.gated_mlp(x, *mlp, activation=pk.Activation(), rows=9, backend=backend)
        first, second = matmuls(hidden, [stack[0], mlp[1]], [None, None], rows=9, backend=backend)
        by_head = pk.matmul(jnp.stack([x] * 3, axis=1), stack, rows=9, backend=backend)
        return first, second, by_head, pk.grouped_matmul(x, stack, [0, 2, 2, 8], backend=backend)

    return multiply, (with_nan_from(9, normal(rng, 11, 6)), mlp_weights(rng), normal(rng, 3, 5, 6))


def bulk_case(rng, rows=397):
    """No side is whole vectors, and each has several blocks. The second product is as narrow as LoRA's."""

    def multiply(backend, x, wide, narrow):
        hidden = pk.matmul(x, wide, rows=rows, backend=backend)
        return hidden, pk.matmul(hidden[:, :5], narrow, rows=rows, backend=backend)

    x = with_nan_from(rows, normal(rng, 400, 133))
    return multiply, (x, normal(rng, 401, 133) / 12, normal(rng, 70, 5) / 4)


CASES = {
    "dense": attention_case,
    "sparse": functools.partial(attention_case, picks=5),
    "kda": kda_case,
    "gated_kda": gated_kda_case,
    "experts": experts_case,
    "products": products_case,
}
LARGER = {
    "several blocks": functools.partial(attention_case, contexts=(420, 0, 1, 140), new=(290, 0, 1, 140)),
    "not causal": functools.partial(attention_case, contexts=(300, 5), new=(140, 5), causal=False),
    "every third": functools.partial(attention_case, contexts=(400, 2), new=(400, 2), key_heads=1, every=3),
    "bulk": bulk_case,
    "wide kda": functools.partial(kda_case, lengths=(50, 1, 0, 17), key=20, value=70),
}


def loss_of(name, backend):
    function, arrays = (CASES | LARGER)[name](np.random.default_rng(0))

    def loss(arrays):
        return sum(jnp.sin(out + 1).sum() for out in jax.tree.leaves(function(backend, *arrays)))

    return loss, arrays


@functools.cache
def gradient_of(name, backend):
    loss, arrays = loss_of(name, backend)
    return jax.jit(jax.grad(loss))(arrays)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *(pytest.param(name, "auto", marks=[_SLOW] * (name == "gated_kda")) for name in CASES),
        *(pytest.param(name, "gpu:interpret", marks=_SLOW) for name in ("dense", "experts", "products")),
        pytest.param("sparse", "tpu:interpret", marks=_SLOW),
    ],
)
def test_every_input_has_the_references_gradient(name, backend):
    gradients_close(gradient_of(name, backend), gradient_of(name, "reference"), 1e-4)


@fast_backends
@pytest.mark.parametrize("name", LARGER)
def test_gradients_across_blocks(name, backend):
    gradients_close(gradient_of(name, backend), gradient_of(name, "reference"), 1e-4)


@needs_native
@pytest.mark.parametrize(("dtype", "rows"), [(jnp.bfloat16, 290), (jnp.float32, 0)])
def test_many_rows_with_bfloat16_weights(dtype, rows):
    rng = np.random.default_rng(3)
    x, weight, given = (small_integers(rng, *shape) for shape in ((300, 9), (21, 9), (300, 21)))
    multiply = functools.partial(pk.matmul, rows=rows, dtype=jnp.float32, backend="native")
    out, pull_back = jax.vjp(multiply, jnp.asarray(x, dtype), jnp.asarray(weight, jnp.bfloat16))
    found = out, *pull_back(given)
    x[rows:] = given[rows:] = 0
    for actual, expected in zip(found, (x @ weight.T, given @ weight, as_bfloat16(given.T @ x)), strict=True):
        np.testing.assert_array_equal(np.float32(actual), expected)


def _forward_mode(loss, arrays):
    return jax.jacfwd(lambda step: loss(_moved(arrays, step)))(jnp.ones(2))


def _gradient_of_vmap(loss, arrays):
    return jax.grad(lambda steps: jax.vmap(lambda step: loss(_moved(arrays, step)))(steps).sum())(jnp.eye(2))


def _hessian(loss, arrays):
    return jax.hessian(lambda step: loss(_moved(arrays, step)))(jnp.ones(2))


def _gradient_of_gradient(loss, arrays):
    return jax.grad(lambda step: jax.grad(lambda step: loss(_moved(arrays, step)))(step)[0])(jnp.ones(2))


def _gradient_of_jvp(loss, arrays):
    return jax.grad(lambda at: jax.jvp(lambda step: loss(_moved(arrays, step)), (at,), (at,))[1])(jnp.ones(2))


def _moved(arrays, step):
    """Moves the inputs along two directions."""
    return jax.tree.map(lambda x: x + np.cos(np.arange(2 * x.size)).reshape(*x.shape, 2) @ step / 50, arrays)


@_SLOW
@pytest.mark.parametrize(
    ("name", "transformation"),
    [
        ("products", _forward_mode),
        ("experts", _gradient_of_vmap),
        ("dense", _hessian),
        ("kda", _gradient_of_gradient),
        ("sparse", _gradient_of_jvp),
    ],
)
def test_other_transformations_still_work(name, transformation):
    actual, expected = (
        jax.jit(functools.partial(transformation, *loss_of(name, backend)))()
        for backend in ("auto", "reference")
    )
    gradients_close(actual, expected, 1e-4)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(dict(equation.params)):
            yield from equations(inner) if hasattr(inner, "eqns") else ()


@needs_native
@pytest.mark.parametrize("name", CASES)
def test_the_forward_pass_runs_only_the_kernels(name):
    loss, arrays = loss_of(name, "native")
    plain, forward = (jax.make_jaxpr(f)(arrays) for f in (loss, lambda arrays: jax.vjp(loss, arrays)))
    plain, forward = (
        collections.Counter(x.primitive.name for x in equations(each)) for each in (plain, forward)
    )
    assert forward["ffi_call"] == plain["ffi_call"] > 0
    assert not {"dot_general", "scan", "while"} & set(forward)


def temporary_bytes(function, *shapes):
    compiled = jax.jit(function).lower(*shapes).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def floats(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


@_SLOW
@pytest.mark.parametrize("name", ["dense", "sparse", "kda", "experts"])
def test_memory_is_a_few_times_that_of_the_inputs(name):
    tokens, options = 1 << 16, {"backend": "xla"}

    def loss(x, stack):
        if name == "kda":
            return jnp.sin(pk.kda(x, x, x, -x * x, x[..., 0], **options)[0]).sum()
        picks = x[:, 0, :4].astype(jnp.int32)
        if name == "experts":
            arrays = x[:, 0], stack, stack, stack, picks, x[:, 0, :4]
            return jnp.sin(pk.routed_mlp(*arrays, activation=pk.Activation(), **options)).sum()
        selected = jnp.tile(picks, (1, 32)) if name == "sparse" else None
        arrays = x, x[None], pk.Sequences.whole(1, tokens)
        return jnp.sin(pk.attention(*arrays, scale=1, values=(0, 64), selected=selected, **options)).sum()

    held = temporary_bytes(jax.grad(loss, (0, 1)), floats(tokens, 1, 64), floats(256, 64, 64))
    assert held < 16 * tokens * 64 * 4


@needs_native
@pytest.mark.parametrize("piece", [1 << 22, 50_000], ids=["whole", "in pieces"])
def test_frozen_weights_are_widened_one_at_a_time(piece, monkeypatch):
    monkeypatch.setattr(xla, "PIECE", piece)
    rng, width = np.random.default_rng(1), 509 + piece % 7
    weights = [jnp.asarray(normal(rng, width, width) / width**0.5, jnp.bfloat16) for _ in range(8)]

    def loss(x, weights, backend="native"):
        return jnp.sin(functools.reduce(functools.partial(pk.matmul, backend=backend), weights, x)).sum()

    x = normal(rng, 3, width)
    assert temporary_bytes(jax.grad(loss), x, weights) < 2.5 * 4 * min(piece, width**2) + 40 * x.nbytes
    trees_close(
        jax.jit(jax.grad(loss))(x, weights),
        jax.jit(jax.grad(loss), static_argnums=2)(x, weights, "reference"),
    )
