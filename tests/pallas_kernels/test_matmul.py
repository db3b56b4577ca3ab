import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk

from support.operators import (
    close,
    edges,
    every_backend,
    every_native,
    gradients_close,
    main_backends,
    normal,
)
from support.quantised import E2M1, FP8_CODES, draw_experts, e4m3, fitting, hidden_in_float64, weight

every_format = pytest.mark.parametrize("stored", ["float32", "bfloat16", "mxfp4", "fp8", "fp8-odd"])


def affordable(hidden, backend):
    """The widest MLPs are for the waves of `native`. Pallas's interpreter copies an array for each tile."""
    return min(hidden, 300) if backend.endswith((":interpret", ":simulate")) else hidden


def mlp_in_float64(x, gate, up, down, caps):
    return hidden_in_float64(x, gate, up, caps) @ down.T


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
@pytest.mark.parametrize("rows_at_once", [1, 136])
def test_every_fp8_code_and_partial_blocks(backend, rows_at_once):
    codes, scale = np.resize(FP8_CODES, (200, 136)), np.array([[0.3, 7], [1e-4, -2]], np.float32)
    expected = e4m3(codes).astype(np.float32) * np.kron(scale, np.ones((128, 128), np.float32))[:200, :136]
    for columns in (136, 128):  # whole steps take another path
        matrix = pk.Fp8(codes[:, :columns], scale[:, : -(-columns // 128)])
        x = np.eye(columns, dtype=np.float32)[-rows_at_once:]
        np.testing.assert_array_equal(pk.matmul(x, matrix, backend=backend), x @ expected[:, :columns].T)


def test_too_few_fp8_scales_are_refused():
    matrix = pk.Fp8(np.zeros((576, 128), np.uint8), np.ones((4, 1), np.float32))
    with pytest.raises(ValueError, match=r"scale of weight has shape \[4, 1\], but \[5, 1\]"):
        pk.matmul(np.ones((1, 128), np.float32), matrix)


@every_backend
def test_the_limit_clamps_the_gate_from_above_and_up_from_both_sides(backend):
    x = np.array([[-9, 1], [9, 1], [1, -9], [1, 9], [1, 1]], np.float32)
    gate, up = np.eye(2, dtype=np.float32)[:, None]
    out = pk.gated_mlp(x, gate, up, gate[:, :1], activation=pk.Activation(limit=2.0), backend=backend)
    a, b = np.array([[-9, 2, 1, 1, 1], [1, 1, -2, 2, 1]])
    close(out[:, 0], a / (1 + np.exp(-a)) * b)


@every_backend
@pytest.mark.parametrize(
    ("caps", "tokens", "hidden"), [((4.0, 25.0), 5, 45), ((4.0, None), 5, 45), ((None, None), 270, 17000)]
)
def test_gated_mlp(backend, caps, tokens, hidden):
    rng, hidden = np.random.default_rng(3), affordable(hidden, backend)
    stored, values = zip(
        *(weight(rng, "bfloat16", *s) for s in [(hidden, 9), (hidden, 9), (7, hidden)]), strict=True
    )
    x = normal(rng, tokens, 9) * (np.logspace(-3, 1.5, tokens, dtype=np.float32)[:, None] if caps[0] else 1)
    out = pk.gated_mlp(x, *stored, activation=pk.Activation(*caps), backend=backend)
    expected = mlp_in_float64(x, *values, caps)
    size = np.abs(expected).max(axis=1, keepdims=True)
    close(out / size, expected / size)


@every_backend
@pytest.mark.parametrize(
    ("stored", "tokens", "hidden"),
    [("float32", 1, 19), ("mxfp4", 150, 64), ("fp8", 9, 200), ("bfloat16", 140, 17000)],
)
def test_routed_mlp_with_a_busy_expert_an_idle_one_and_picks_of_none(backend, stored, tokens, hidden):
    rng, hidden = np.random.default_rng(4), affordable(hidden, backend)
    stacks, values = draw_experts(rng, stored, 5, 32, hidden)
    x, shares = normal(rng, tokens + 1, 32), rng.random((tokens + 1, 2), np.float32)
    experts = np.stack([np.full(tokens + 1, 4), rng.integers(1, 4, tokens + 1)], axis=1)
    x[-1], shares[-1] = np.nan, np.nan
    experts[::3, 1] = experts[1::6] = -1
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
@pytest.mark.optimized
def test_a_row_has_the_same_bits_in_any_batch(backend, stored):
    rng = np.random.default_rng(5)
    matrix, _ = weight(rng, stored, 100, 2304)
    x = normal(rng, 200, 2304)
    whole = np.asarray(pk.matmul(x, matrix, backend=backend))
    for rows in (1, 2, 3, 4, 5, 7, 8, 10, 13, 18, 19, 131):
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
    gradients_close(gradient(x, shares, backend), gradient(x, shares, "reference"))


@every_native
def test_kernels_refuse_an_expert_that_does_not_exist(backend):
    stacks, _ = draw_experts(np.random.default_rng(7), "float32", 2, 4, 4)
    routing = np.array([[2]]), np.ones((1, 1))
    with pytest.raises(Exception, match="expert id is out of range"):
        pk.routed_mlp(
            jnp.ones((1, 4)), *stacks, *routing, activation=pk.Activation(), backend=backend
        ).block_until_ready()
