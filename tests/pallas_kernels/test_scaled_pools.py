"""Pools of 8 bits with scales. What the operators read is checked against float64 on the decoded bytes."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.backends import CompileOnlyBackend
from pallas_kernels.cache import cache_rows, rotate_and_cache
from pallas_kernels.pages import as_stored, in_float32
from pallas_kernels.tiles.calls import kernel_calls

from support.operators import (
    attention_in_float64,
    best_positions,
    close,
    every_backend,
    every_instruction_set,
    every_native,
    gradients_close,
    main_backends,
    normal,
    paged,
    small_integers,
    visible_rows,
)
from support.quantised import e4m3

both_codes = pytest.mark.parametrize("codes", [np.uint8, np.int8], ids=["fp8", "int8"])


def decoded(pool):
    """Reads the bytes as docs/kernels.md describes them."""
    data, width = np.asarray(pool.data), pool.dtype.width
    scales = data[..., width : width + 4].copy().view(ml_dtypes.bfloat16).astype(np.float64)
    codes = data[..., :width] if data.dtype == np.int8 else e4m3(data[..., :width])
    return codes * np.repeat(scales, [pool.dtype.split, width - pool.dtype.split], axis=-1)


def scaled_pages(rng, contexts, new, page_size, dtype):
    """Returns the pool, its sequences, and the values that it holds of the contexts."""
    pool, sequences = paged(rng, contexts, new, page_size)
    return as_stored(pool, dtype), sequences, [decoded(as_stored(rows, dtype)) for rows in contexts]


def of_any_size(rng, *shape, split, octaves=100):
    sizes = 2 ** rng.uniform(-octaves, octaves, (*shape[:-1], 2))
    return np.float32(normal(rng, *shape) * np.repeat(sizes, [split, shape[-1] - split], axis=-1))


@both_codes
def test_each_part_of_a_row_keeps_its_precision_at_any_size(codes):
    rows, dtype = (
        of_any_size(np.random.default_rng(0), 300, 2, 40, split=32),
        pk.ScaledDtype(codes, 40, 32, 3),
    )
    stored = as_stored(rows, dtype)
    np.testing.assert_array_equal(jax.jit(dtype.encode)(rows), stored.data)
    for values in in_float32(stored), jax.jit(in_float32)(stored):
        np.testing.assert_array_equal(values, decoded(stored))
    for part in slice(32), slice(32, None):
        sizes, errors = np.abs(rows[..., part]), np.abs(decoded(stored) - rows)[..., part]
        largest = sizes.max(axis=-1, keepdims=True)
        half_a_step = largest / 252 if codes == np.int8 else np.maximum(sizes / 16, largest / 224 * 2**-10)
        assert (errors <= half_a_step).all()


@both_codes
def test_zeros_stay_and_what_is_not_finite_shows(codes):
    rows = np.float32([[0, 0, 0, 0], [1, np.nan, 127, 0], [0, 127, -np.inf, 1]])
    top = 127 if codes == np.int8 else 128
    expected = [[0, 0, 0, 0], [np.nan, np.nan, top, 0], [0, top, np.nan, np.nan]]
    for each in rows, jnp.asarray(rows):
        np.testing.assert_array_equal(in_float32(as_stored(each, pk.ScaledDtype(codes, 4, 2))), expected)


@every_native
@both_codes
@pytest.mark.slow
def test_native_writes_the_bytes_of_write_rows(backend, codes):
    rng, dtype = np.random.default_rng(1), pk.ScaledDtype(codes, 42, 21, 2)
    rows = of_any_size(rng, 12, 30, 42, split=21)
    rows[:, 0], rows[:, 1, 3], rows[:, 2, 40] = 0, np.nan, np.inf
    rows[:, 3], rows[:, 3, ::21] = rng.integers(-100, 100, (12, 42)) / 2, 127  # ties
    sequences = jax.tree.map(jnp.asarray, paged(rng, [np.zeros((20, 1)), np.zeros((3, 1))], [9, 3], 7)[1])
    for pooling in pk.Pooling(3, 7), pk.Pooling(1, 7):
        pool = pk.ScaledPool(jnp.ones((6, pooling.rows_per_page, 30, 48), codes), dtype)
        expected = pk.write_rows(pool, rows, sequences, pooling).data
        assert (expected != 1).any()
        np.testing.assert_array_equal(
            cache_rows(pool, rows, sequences, pooling, backend=backend).data, expected
        )

    k, v = np.split(of_any_size(rng, 12, 30, 42, split=21), 2, axis=-1)
    exact = jnp.zeros(pool.shape), pool
    plain, scaled = (
        rotate_and_cache(k, k, v, [0.3] * np.ones(8), p, sequences, backend=backend) for p in exact
    )
    written = np.asarray(plain[1]).any(axis=-1)
    np.testing.assert_array_equal(scaled[1].data[written], dtype.encode(np.asarray(plain[1]))[written])
    np.testing.assert_array_equal(scaled[0], plain[0])


@every_backend
@pytest.mark.parametrize(
    ("codes", "row", "split", "key", "values", "block"),
    [
        pytest.param(np.int8, (1, 51), 35, 51, (0, 35), 1, id="latent-tokens"),
        pytest.param(np.uint8, (2, 128), 64, 64, (64, 128), None, id="key-heads-dense"),
        pytest.param(np.int8, (1, 24), 8, 24, (4, 20), 16, id="across-the-split-blocks"),
    ],
)
def test_attention_against_float64(backend, codes, row, split, key, values, block):
    rng, totals, new = np.random.default_rng(2), [83, 3], [4, 1]
    contexts = [1e4 * of_any_size(rng, total, *row, split=split, octaves=2) for total in totals]
    dtype = pk.ScaledDtype(codes, row[1], split, padding=row[0])
    pool, sequences, contexts = scaled_pages(rng, contexts, new, 16, dtype)
    q, picks = normal(rng, 6, 4, key), [4, -1, 0, 2, 81]
    options = {"selected": np.tile(picks, (6, 1)), "block": block} if block else {}
    out = pk.attention(q, pool, sequences, scale=1e-5, values=values, backend=backend, **options)
    for t, rows in enumerate(visible_rows(contexts, new)):
        rows = rows[np.isin(np.arange(len(rows)) // block, picks)] if block else rows
        close(out[t] / 1e4, attention_in_float64(q[t], rows, 1e-5, values) / 1e4)
    assert not out[5].any()


@every_instruction_set
@pytest.mark.slow
def test_bfloat16_queries_read_fp8_exactly_and_in_any_batch(backend):
    rng, dtype = np.random.default_rng(3), pk.ScaledDtype(np.uint8, 128, 64)
    pool, sequences, _ = scaled_pages(
        rng, [of_any_size(rng, 90, 2, 128, split=64, octaves=2)], [9], 16, dtype
    )
    q, options = normal(rng, 9, 4, 64).astype(jnp.bfloat16), {"scale": 0.1, "values": (64, 128)}
    expected = pk.attention(q, in_float32(pool).astype(jnp.bfloat16), sequences, backend=backend, **options)
    np.testing.assert_array_equal(pk.attention(q, pool, sequences, backend=backend, **options), expected)
    last = sequences._replace(boundaries=np.int32([0, 1]), past=np.int32([89]))
    np.testing.assert_array_equal(pk.attention(q[8:], pool, last, backend=backend, **options), expected[8:])


@every_backend
def test_selection_alone_and_with_attention(backend):
    """Each key has a scale of its own, and its scores are exact in any order."""
    rng, totals, new = np.random.default_rng(4), [90, 5], [3, 1]
    indexed = [small_integers(rng, total, 21) * 2.0 ** rng.integers(9, 12, (total, 1)) for total in totals]
    keys, sequences, indexed = scaled_pages(
        np.random.default_rng(5), indexed, new, 16, pk.ScaledDtype(np.int8, 21)
    )
    contexts, dtype = [normal(rng, total, 1, 24) for total in totals], pk.ScaledDtype(np.uint8, 24, 16)
    pool, _, contexts = scaled_pages(np.random.default_rng(5), contexts, new, 16, dtype)
    index_q, weights, q = small_integers(rng, 4, 3, 21), small_integers(rng, 4, 3), normal(rng, 4, 2, 24)
    options = {"top_k": 9, "backend": backend}
    ids = pk.select(index_q, weights, keys, sequences, **options)
    out, fused = pk.select_and_attend(
        index_q, weights, keys, q, pool, sequences, scale=0.2, values=(0, 16), **options
    )
    for t, (own, rows) in enumerate(
        zip(visible_rows(indexed, new), visible_rows(contexts, new), strict=True)
    ):
        best = best_positions(index_q[t], weights[t], own, 9)
        assert ids[t].tolist() == fused[t].tolist() == best
        close(out[t], attention_in_float64(q[t], rows[best[: len(rows)]], 0.2, (0, 16)))


@main_backends
@pytest.mark.slow
@pytest.mark.parametrize("selected", [None, np.int32([[0, 2, 5]] * 2)])
def test_queries_have_their_gradient(backend, selected):
    rng = np.random.default_rng(6)
    pool, sequences, _ = scaled_pages(rng, [normal(rng, 9, 1, 12)], [2], 4, pk.ScaledDtype(np.int8, 12, 8))
    q, options = normal(rng, 2, 3, 12), {"scale": 0.3, "values": (0, 8), "selected": selected}

    def gradient(pool, backend):
        return jax.grad(lambda q: (pk.attention(q, pool, sequences, backend=backend, **options) ** 2).sum())(
            q
        )

    gradients_close(gradient(pool, backend), gradient(in_float32(pool), "reference"))


@pytest.mark.parametrize(("pages", "has_kernels"), [(2**18, True), (2**18 + 1, False), (2**19 + 1, True)])
def test_pools_of_two_to_four_gibibytes_are_left_to_xla(pages, has_kernels):
    """A tile kernel's signed offsets would miss their bytes past 2 GiB."""
    sequences, backend = pk.Sequences.whole(1, 1), CompileOnlyBackend("gpu")
    q, weights, options = jnp.ones((1, 1, 124)), jnp.ones((1, 1)), {"scale": 1, "values": (0, 8)}
    for read in (
        lambda pool: pk.attention(q, pool, sequences, backend=backend, **options),
        lambda pool: pk.project_and_select(
            weights, q[0].T, weights, pool[:, :, 0], sequences, top_k=1, backend=backend
        ),
        lambda pool: pk.select_and_attend(
            q, weights, pool[:, :, 0], q, pool, sequences, top_k=1, backend=backend, **options
        ),
    ):
        data = jax.ShapeDtypeStruct((pages, 64, 1, 128), np.int8)
        calls = kernel_calls(read, pk.ScaledPool(data, pk.ScaledDtype(np.int8, 124)))
        assert any(each.dtype == np.int8 for call in calls for each in call.inputs) == has_kernels


def test_bad_layouts_are_refused():
    dtype, sequences = pk.ScaledDtype(np.int8, 8, 4), pk.Sequences.whole(1, 1)
    q, weights = jnp.ones((1, 1, 8)), jnp.ones((1, 1))
    for data in jnp.zeros((1, 1, 1, 8), np.int8), jnp.zeros((1, 1, 1, 12), np.uint8):
        with pytest.raises(ValueError, match="needs 12 in int8"):
            pk.attention(q, pk.ScaledPool(data, dtype), sequences, scale=1, values=(0, 4))
    with pytest.raises(ValueError, match="split must be 0"):
        pk.select(q, weights, pk.ScaledPool(jnp.zeros((1, 1, 12), np.int8), dtype), sequences, top_k=1)
    with pytest.raises(ValueError, match="not float32"):
        pk.ScaledDtype(np.float32, 8)
    with pytest.raises(ValueError, match="split at 9"):
        pk.ScaledDtype(np.int8, 8, 9)
