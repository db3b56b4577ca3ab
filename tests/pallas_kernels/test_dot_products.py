"""BF16 and INT8 arithmetic on every instruction set of this CPU, and on their scalar stand-ins."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.backends import native_library
from pallas_kernels.cpu import limits
from pallas_kernels.cpu.library import Dot

from support.operators import as_bfloat16, close, every_instruction_set, normal, paged, visible_rows
from support.quantised import (
    clear_of_ties,
    draw_experts,
    fitting,
    hidden_in_float64,
    rounded_to_int8,
    weight,
    with_int8_inputs,
)

IN_BFLOAT16 = ["bfloat16", "mxfp4", "nvfp4", "int4-row", "int4-16-zero", "int4-128-zero"]
IN_BFLOAT16 += ["int8-row", "int8-32-zero", "fp8", "fp8-24x48", "fp8-row", "mxfp8"]
IN_INT8 = ["int8-row", "int8-32-zero", "int8-odd", "int4-row", "int4-16-zero", "int4-64", "mxfp4", "nvfp4"]
IN_INT8 += ["int4-128-zero"]
ROW_COUNTS = (1, 2, 5, 6, 7, 12, 13, 29)  # each kernel, and each height of a tile
every_shape = pytest.mark.parametrize(
    ("outputs", "inputs"), [(7, 10), (83, 2150), pytest.param(37, 2304, marks=pytest.mark.slow)]
)


def assert_right_and_alike_in_any_batch(backend, x, matrix, expected):
    multiply = jax.jit(lambda x, w, rows: pk.matmul(x, w, rows=rows, dtype=jnp.float32, backend=backend))
    whole = np.asarray(multiply(x, matrix, len(x)))
    close(whole, expected)
    for rows in ROW_COUNTS:
        part = np.asarray(multiply(np.roll(x, -3, axis=0), matrix, rows))
        np.testing.assert_array_equal(part[:rows], whole[3 : 3 + rows])
        assert not part[rows:].any()


@every_instruction_set
@every_shape
def test_bfloat16_products(backend, outputs, inputs):
    rng = np.random.default_rng(0)
    for stored in IN_BFLOAT16:
        matrix, values = weight(rng, stored, outputs, fitting(stored, inputs))
        x = normal(rng, 33, values.shape[1]).astype(jnp.bfloat16)
        assert_right_and_alike_in_any_batch(backend, x, matrix, x.astype(np.float64) @ values.T)


@every_instruction_set
@every_shape
def test_int8_products(backend, outputs, inputs):
    rng = np.random.default_rng(1)
    for stored in IN_INT8:
        matrix, values = weight(rng, stored, outputs, fitting(stored, inputs))
        x = normal(rng, 300, values.shape[1])
        x = x[clear_of_ties(x, 3e-5)][:33]
        assert_right_and_alike_in_any_batch(
            backend, x, with_int8_inputs(matrix), rounded_to_int8(x) @ values.T
        )


@every_instruction_set
def test_the_largest_integers_do_not_saturate(backend):
    """Without VNNI, two products are summed in 16 bits."""
    x = np.repeat(np.float32([[127], [-127]]), 256, axis=1)
    codes = np.repeat(np.int8([[-128], [127]]), 256, axis=1)
    matrix = pk.Int8(codes, np.ones((2, 1), np.float32), int8_inputs=True)
    np.testing.assert_array_equal(pk.matmul(x, matrix, backend=backend), x @ codes.T)


@every_instruction_set
@pytest.mark.parametrize("stored", ["bfloat16", "fp8-24x48", "int8-32-zero"])
def test_experts_in_bfloat16_round_their_hidden_activations_only_with_its_instruction(backend, stored):
    """So the result shows which arithmetic ran. One expert has more rows than a block, and one has one."""
    rng = np.random.default_rng(2)
    stacks, values = draw_experts(rng, stored, 3, fitting(stored, 40), fitting(stored, 70))
    x, experts = normal(rng, 280, fitting(stored, 40)).astype(jnp.bfloat16), np.zeros((280, 1), int)
    experts[5] = 2
    options = {"activation": pk.Activation(), "dtype": jnp.float32, "backend": backend}
    out = np.asarray(pk.routed_mlp(x, *stacks, experts, np.ones((280, 1)), **options))
    rounds = native_library(backend).instructions.bfloat16 != Dot.FLOAT32
    for expert, rows in (0, experts[:, 0] == 0), (2, [5]):
        hidden = hidden_in_float64(x[rows].astype(np.float64), values[0][expert], values[1][expert])
        exact, rounded = (each @ values[2][expert].T for each in (hidden, as_bfloat16(hidden)))
        expected, other = (rounded, exact) if rounds else (exact, rounded)
        assert np.median(np.abs(out[rows] - expected)) < 1e-6 < 1e-4 < np.median(np.abs(out[rows] - other))
        close(out[rows], expected, 1e-2)  # an activation near a tie may round the other way


@every_instruction_set
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    ("heads", "row", "key", "values"),
    [(6, (2, 128), 64, (64, 128)), (8, (1, 224), 96, (96, 224)), (7, (1, 45), 45, (0, 21))],
)
def test_attention_is_right_and_has_the_same_bits_when_threads_share_a_context(
    backend, dtype, heads, row, key, values
):
    rng = np.random.default_rng(3)
    context, q = as_bfloat16(normal(rng, 700, *row)), normal(rng, 80, heads, key).astype(dtype)

    def last(new, total):
        pool, sequences = paged(rng, [context[:total]], [new], 16, np.uint16)
        queries = q[total - new - 620 : total - 620]
        return np.asarray(pk.attention(queries, pool, sequences, scale=0.2, values=values, backend=backend))

    whole = last(80, 700)
    for token, rows in list(enumerate(visible_rows([context], [80])))[::9]:
        rows = np.repeat(rows, heads // row[0], axis=1)
        weights = jax.nn.softmax(0.2 * np.einsum("hd,shd->hs", q[token].astype(np.float64), rows[..., :key]))
        expected = np.einsum("hs,shv->hv", weights, rows[..., slice(*values)])
        close(whole[token], expected, 2e-5 if dtype == jnp.float32 else 4e-3)
    for new, total in (1, 641), (1, 700), (2, 657), (3, 665):
        np.testing.assert_array_equal(last(new, total), whole[total - new - 620 : total - 620])


@every_instruction_set
@pytest.mark.parametrize("operands", ["bfloat16", "int8"])
def test_the_probe_of_each_instruction_runs(backend, operands, monkeypatch):
    monkeypatch.setattr(limits, "best_seconds", lambda run, factor: float(np.isfinite(run(factor)).all()))
    assert limits.arithmetic_rate(1 << 20, operands, backend) == pytest.approx(2 << 20, rel=1e-3)
