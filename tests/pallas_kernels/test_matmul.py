import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk

from support.operators import close, edges, every_backend, every_native, main_backends, normal

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
every_format = pytest.mark.parametrize("stored", ["float32", "bfloat16", "mxfp4"])


def weight(rng, stored, *shape):
    """A stored weight, and its values in float64."""
    if stored != "mxfp4":
        values = (normal(rng, *shape) * shape[-1] ** -0.5).astype(jnp.dtype(stored))
        return values, values.astype(np.float64)
    codes = rng.integers(0, 16, shape, np.uint8)
    scale = rng.integers(119, 123, (*shape[:-1], shape[-1] // 32), np.uint8)
    values = E2M1[codes] * np.repeat(2.0 ** (scale.astype(int) - 127), 32, axis=-1)
    return pk.Mxfp4(codes[..., ::2] | codes[..., 1::2] << 4, scale), values


def fitting(stored, inputs):
    return -(-inputs // 32) * 32 if stored == "mxfp4" else inputs


def mlp_in_float64(x, gate, up, down, caps):
    a, b = x @ gate.T, x @ up.T
    capped = [v if cap is None else cap * np.tanh(v / cap) for v, cap in zip((a, b), caps, strict=True)]
    return (capped[0] / (1 + np.exp(-a)) * capped[1]) @ down.T


@every_backend
@every_format
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"), [(1, 1, 1), (3, 50, 2080), (141, 419, 1061), (7, 2100, 2048)]
)
def test_dense(backend, stored, tokens, outputs, inputs):
    rng, inputs = np.random.default_rng(0), fitting(stored, inputs)
    matrix, values = weight(rng, stored, outputs, inputs)
    x = normal(rng, tokens + 2, inputs)
    x[tokens:] = np.nan
    close(pk.matmul(x, matrix, rows=tokens, backend=backend), np.nan_to_num(x) @ values.T)


@every_backend
def test_a_matrix_per_head_and_bfloat16_activations(backend):
    rng = np.random.default_rng(1)
    matrix, values = weight(rng, "bfloat16", 3, 13, 20)
    x = normal(rng, 9, 3, 20).astype(jnp.bfloat16)
    assert pk.matmul(x, matrix, backend=backend).dtype == jnp.bfloat16
    expected = np.einsum("thi,hoi->tho", x.astype(np.float64), values)
    close(pk.matmul(x, matrix, dtype=jnp.float32, backend=backend), expected)


@every_backend
@every_format
def test_grouped(backend, stored):
    rng, sizes = np.random.default_rng(2), [0, 150, 1, 0, 7, 2, 0]
    stack, values = weight(rng, stored, len(sizes), 21, fitting(stored, 45))
    x, bounds = normal(rng, 170, values.shape[-1]), edges(sizes)
    expected = np.zeros((170, 21))
    for g in range(len(sizes)):
        expected[bounds[g] : bounds[g + 1]] = x[bounds[g] : bounds[g + 1]] @ values[g].T
    close(pk.grouped_matmul(x, stack, bounds, backend=backend), expected)


@every_backend
def test_every_mxfp4_code_in_both_nibbles(backend):
    codes = np.concatenate([np.arange(16), np.roll(np.arange(16), 1)]).astype(np.uint8)
    packed = np.tile(codes[::2] | codes[1::2] << 4, (4, 1))
    matrix = pk.Mxfp4(packed, np.array([[126], [127], [134], [255]], np.uint8))
    out = np.asarray(pk.matmul(np.eye(32, dtype=np.float32), matrix, backend=backend))
    np.testing.assert_array_equal(out[:, :3], E2M1[codes][:, None] * [0.5, 1, 128])
    assert np.isnan(out[:, 3]).all()


@every_backend
@pytest.mark.parametrize(
    ("caps", "tokens", "hidden"), [((4.0, 25.0), 5, 45), ((4.0, None), 5, 45), ((None, None), 270, 17000)]
)
def test_gated_mlp(backend, caps, tokens, hidden):
    rng = np.random.default_rng(3)
    stored, values = zip(
        *(weight(rng, "bfloat16", *s) for s in [(hidden, 9), (hidden, 9), (7, hidden)]), strict=True
    )
    x = normal(rng, tokens, 9) * (np.logspace(-3, 1.5, tokens, dtype=np.float32)[:, None] if caps[0] else 1)
    out = pk.gated_mlp(x, *stored, activation=pk.Activation(*caps), backend=backend)
    expected = mlp_in_float64(x, *values, caps)
    size = np.abs(expected).max(axis=1, keepdims=True)
    close(out / size, expected / size)


def draw_experts(rng, stored, count, inputs, hidden):
    shapes = [(count, hidden, inputs), (count, hidden, inputs), (count, inputs, hidden)]
    return zip(*(weight(rng, stored, *shape) for shape in shapes), strict=True)


@every_backend
@pytest.mark.parametrize(
    ("stored", "tokens", "hidden"), [("float32", 1, 19), ("mxfp4", 150, 64), ("bfloat16", 140, 17000)]
)
def test_routed_mlp_with_one_busy_and_one_idle_expert(backend, stored, tokens, hidden):
    rng = np.random.default_rng(4)
    stacks, values = draw_experts(rng, stored, 5, 32, hidden)
    x, shares = normal(rng, tokens + 1, 32), rng.random((tokens + 1, 2), np.float32)
    experts = np.stack([np.full(tokens + 1, 4), rng.integers(1, 4, tokens + 1)], axis=1)
    x[-1], shares[-1] = np.nan, np.nan
    expected = np.zeros(x.shape)
    for expert in range(5):
        rows, columns = np.nonzero(experts[:-1] == expert)
        output = mlp_in_float64(x[rows], *(v[expert] for v in values), (4, 25))
        expected[rows] += shares[rows, columns, None] * output
    out = pk.routed_mlp(
        x, *stacks, experts, shares, activation=pk.Activation(4, 25), rows=tokens, backend=backend
    )
    close(out, expected)


@every_native
@every_format
def test_a_row_has_the_same_bits_in_any_batch(backend, stored):
    rng = np.random.default_rng(5)
    matrix, _ = weight(rng, stored, 100, 2304)
    x = normal(rng, 200, 2304)
    whole = np.asarray(pk.matmul(x, matrix, backend=backend))
    for rows in (1, 2, 3, 4, 5, 131):
        part = pk.matmul(np.roll(x, -9, axis=0), matrix, rows=rows, backend=backend)
        np.testing.assert_array_equal(np.asarray(part)[:rows], whole[9 : 9 + rows])


@main_backends
def test_gradient_through_packed_experts(backend):
    rng = np.random.default_rng(6)
    stacks, _ = draw_experts(rng, "mxfp4", 3, 32, 32)
    x, experts, shares = normal(rng, 9, 32), rng.integers(0, 3, (9, 2)), normal(rng, 9, 2)

    def loss(x, shares, backend):
        return jnp.sum(
            pk.routed_mlp(x, *stacks, experts, shares, activation=pk.Activation(), backend=backend) ** 2
        )

    gradient = jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)
    for actual, expected in zip(gradient(x, shares, backend), gradient(x, shares, "reference"), strict=True):
        assert np.abs(expected).max() > 0
        close(actual, expected)


@every_native
def test_kernels_refuse_an_expert_that_does_not_exist(backend):
    stacks, _ = draw_experts(np.random.default_rng(7), "float32", 2, 4, 4)
    routing = np.array([[2]]), np.ones((1, 1))
    with pytest.raises(Exception, match="expert id is out of range"):
        pk.routed_mlp(
            jnp.ones((1, 4)), *stacks, *routing, activation=pk.Activation(), backend=backend
        ).block_until_ready()
