import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.attention import partial_attention
from pallas_kernels.pages import reserve, reserving_is_free

from support.operators import (
    as_bfloat16,
    attention_in_float64,
    best_positions,
    close,
    every_backend,
    every_native,
    gradients_close,
    main_backends,
    normal,
    paged,
    small_integers,
    visible_rows,
)


@every_backend
@pytest.mark.parametrize("picks", [None, 70])
@pytest.mark.parametrize(
    ("totals", "new", "heads", "row", "key", "values", "page_size", "dtype"),
    [
        pytest.param([1, 300, 9, 80], [1, 70, 0, 1], 5, (1, 13), 13, (0, 11), 7, np.float32, id="odd"),
        pytest.param([150], [1], 96, (1, 576), 576, (0, 512), 64, np.float32, id="latent"),
        pytest.param([90, 20], [9, 20], 54, (3, 40), 16, (16, 40), 1, np.uint16, id="key-heads"),
        pytest.param([200, 70], [141, 70], 3, (3, 9), 4, (4, 9), 16, np.float32, id="own-keys"),
    ],
)
def test_against_float64(backend, picks, totals, new, heads, row, key, values, page_size, dtype):
    rng = np.random.default_rng(0)
    contexts = [as_bfloat16(normal(rng, total, *row)) for total in totals]
    pool, sequences = paged(rng, contexts, new, page_size, dtype)
    q = normal(rng, sum(new) + 2 * (len(new) > 1), heads, key)
    q[sum(new) :] = np.nan
    selected = np.full((len(q), picks), -1) if picks else None
    expected, scale = np.zeros((len(q), heads, values[1] - values[0])), 2 * key**-0.5
    for t, rows in enumerate(visible_rows(contexts, new)):
        if picks:
            chosen = rng.permutation(len(rows))[:picks]
            selected[t, : len(chosen)], rows = chosen, rows[chosen]
        expected[t] = attention_in_float64(q[t], rows, scale, values)
    close(
        pk.attention(q, pool, sequences, scale=scale, values=values, selected=selected, backend=backend),
        expected,
    )


@every_backend
@pytest.mark.parametrize("selected", [None, [[40, 0, -1, 3]] * 12])
def test_a_part_with_every_third_row_and_its_log_total(backend, selected):
    rng, totals, new = np.random.default_rng(9), [450, 4, 1], [6, 4, 1]
    contexts, q = [normal(rng, total, 2, 12) for total in totals], normal(rng, 12, 4, 12)
    pool, sequences = paged(rng, [rows[2::3] for rows in contexts], new, 50)
    sequences = sequences._replace(past=np.subtract(totals, new), page_table=sequences.page_table[:, :3] % 6)
    options = {"scale": 0.3, "values": (0, 8), "every": 3, "backend": backend}
    out, log_total = partial_attention(
        q, pool, sequences, selected=selected and np.int32(selected), **options
    )
    for t, rows in enumerate([*visible_rows(contexts, new), contexts[0][:0]]):
        rows = rows[2::3]
        rows = rows[[row for row in selected[t] if 0 <= row < len(rows)]] if selected else rows
        if not len(rows):
            assert not out[t].any() and (log_total[t] < -1e29).all() and np.isfinite(log_total[t]).all()
            continue
        close(out[t], attention_in_float64(q[t], rows, 0.3, (0, 8)))
        close(log_total[t], np.log(np.exp(0.3 * np.einsum("hd,shd->hs", q[t], rows.repeat(2, 1))).sum(1)))


@every_backend
@pytest.mark.parametrize(("block", "page_size"), [(64, 64), (16, 64), (80, 32), (3, 4)])
def test_blocks_in_any_order_with_gaps_and_cut_at_the_token(backend, block, page_size):
    rng, totals, new = np.random.default_rng(6), [5 * block + 2, 3], [4, 3]
    contexts = [normal(rng, total, 2, 12) for total in totals]
    pool, sequences = paged(rng, contexts, new, page_size)
    q, selected = normal(rng, 8, 4, 12), np.tile([5, -1, 2, 2**31 - 1, 0, 4], (8, 1))
    selected[1] = -1
    expected = np.zeros((8, 4, 8))
    for t, rows in enumerate(visible_rows(contexts, new)):
        if t != 1:
            expected[t] = attention_in_float64(
                q[t], rows[np.isin(np.arange(len(rows)) // block, selected[t])], 0.3, (0, 8)
            )
    options = {"scale": 0.3, "values": (0, 8), "block": block, "backend": backend}
    close(pk.attention(q, pool, sequences, selected=selected, **options), expected)


@every_backend
@pytest.mark.parametrize("block", [1, 16])
def test_a_row_that_is_not_selected_cannot_spoil_the_result(backend, block):
    rng = np.random.default_rng(8)
    q, rows = normal(rng, 1, 2, 8), normal(rng, 3 * block, 1, 8)
    rows[0] = np.inf
    pool, sequences = paged(rng, [rows], [1], 16)
    options = {"scale": 0.3, "values": (0, 8), "block": block, "backend": backend}
    out = pk.attention(q, pool, sequences, selected=[[1, -1, 2]], **options)
    close(out[0], attention_in_float64(q[0], rows[block:], 0.3, (0, 8)))


@every_backend
def test_selection_and_attention_together(backend):
    rng, totals, new = np.random.default_rng(7), [300, 5, 41], [1, 1, 2]
    contexts = [small_integers(rng, total, 2, 24) for total in totals]
    pool, sequences = paged(rng, contexts, new, 16)
    index_q, weights, q = small_integers(rng, 5, 3, 24), small_integers(rng, 5, 3), normal(rng, 5, 40, 24)
    options = {"top_k": 20, "scale": 0.1, "values": (0, 16), "backend": backend}
    out, ids = pk.select_and_attend(index_q, weights, pool[:, :, 0], q, pool, sequences, **options)
    for t, rows in enumerate(visible_rows(contexts, new)):
        best = best_positions(index_q[t], weights[t], rows[:, 0], 20)
        assert ids[t].tolist() == best
        close(out[t], attention_in_float64(q[t], rows[best[: len(rows)]], 0.1, (0, 16)))
    assert (ids[4] == -1).all() and not out[4].any()


@every_backend
def test_attention_that_is_not_causal_stays_within_its_sequence(backend):
    rng, totals, new = np.random.default_rng(4), [300, 1, 40], [300, 1, 30]
    contexts = [normal(rng, total, 2, 12) for total in totals]
    pool, sequences = paged(rng, contexts, new, 50)
    q, owners = normal(rng, sum(new) + 2, 2, 6), np.repeat(range(3), new)
    expected = [
        attention_in_float64(query, contexts[s], 0.5, (6, 12)) for query, s in zip(q, owners, strict=False)
    ]
    out = pk.attention(q, pool, sequences, scale=0.5, values=(6, 12), causal=False, backend=backend)
    close(out, np.pad(expected, [(0, 2), (0, 0), (0, 0)]))


@every_native
@pytest.mark.parametrize(("key_heads", "sharing", "width"), [(2, 3, 8), (3, 1, 64), (3, 2, 80), (5, 4, 48)])
@pytest.mark.optimized
def test_a_token_has_the_same_bits_whichever_tokens_share_its_tile(backend, key_heads, sharing, width):
    rng, options = np.random.default_rng(5), {"scale": 0.3, "values": (width, 2 * width), "backend": backend}
    context, q = normal(rng, 150, key_heads, 2 * width), normal(rng, 150, key_heads * sharing, width)

    def last(new, total):
        pool, sequences = paged(rng, [context[:total]], [new], 16)
        return pk.attention(q[total - new : total], pool, sequences, **options)

    whole = last(150, 150)
    for new, total in ((1, 64), (1, 65), (2, 139), (7, 130), (90, 149)):
        np.testing.assert_array_equal(last(new, total), whole[total - new : total])


@every_backend
def test_sequences_up_to_top_k_equal_dense_attention(backend):
    rng, lengths = np.random.default_rng(1), [1, 7, 8]
    pool, sequences = paged(rng, [normal(rng, n, 1, 6) for n in lengths], lengths, 4)
    q = normal(rng, 16, 2, 6)
    selected = pk.select(q, q[..., 0], pool[:, :, 0], sequences, top_k=8, backend=backend)
    assert (selected < 0).any()
    options = {"scale": 0.4, "values": (0, 6), "backend": backend}
    close(
        pk.attention(q, pool, sequences, selected=selected, **options),
        pk.attention(q, pool, sequences, **options),
    )


@main_backends
@pytest.mark.parametrize("sparse", [False, True])
def test_gradient(backend, sparse):
    rng = np.random.default_rng(2)
    q, pool, sequences = normal(rng, 600, 2, 6), normal(rng, 2, 300, 1, 6), pk.Sequences.whole(2, 300)
    selected = rng.integers(-1, 40, (600, 5)) if sparse else None

    def loss(q, pool, backend):
        out = pk.attention(q, pool, sequences, scale=0.5, values=(1, 5), selected=selected, backend=backend)
        return jnp.sum(jnp.sin(out))

    gradient = jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)
    gradients_close(gradient(q, pool, backend), gradient(q, pool, "reference"), 1e-4)


@every_native
def test_kernels_refuse_a_page_outside_the_pool(backend):
    sequences = pk.Sequences.whole(1, 4)._replace(page_table=np.array([[3]]))
    with pytest.raises(Exception, match="page outside the pool"):
        pk.attention(
            jnp.ones((4, 1, 2)), jnp.ones((3, 4, 1, 2)), sequences, scale=1, values=(0, 2), backend=backend
        ).block_until_ready()


@main_backends
@pytest.mark.skipif(not reserving_is_free(), reason="needs 8 GB that are never touched")
def test_pages_past_two_to_the_32_elements(backend):
    rng, pages = np.random.default_rng(3), (1 << 20) + 5
    rows, q = as_bfloat16(normal(rng, 100, 1, 64)), normal(rng, 100, 2, 64)
    small, low = paged(rng, [rows], [100], 64, np.uint16)
    high = low._replace(page_table=np.array([[pages - 1, pages // 2 + 1]], np.int32))
    pool = jax.jit(pk.write_rows, donate_argnums=0)(reserve((pages, 64, 1, 64), jnp.uint16), rows, high)
    assert pool.size > 1 << 32
    options = {"scale": 0.2, "values": (0, 64), "backend": backend}
    close(pk.attention(q, pool, high, **options), pk.attention(q, small, low, **options))
    keys = jax.jit(pk.write_rows, donate_argnums=0)(reserve((pages, 64, 64), jnp.uint16), rows[:, 0], high)
    np.testing.assert_array_equal(
        pk.select(q, q[..., 0], keys, high, top_k=8, backend=backend),
        pk.select(q, q[..., 0], small[:, :, 0], low, top_k=8, backend=backend),
    )
