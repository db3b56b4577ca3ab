import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk

from support.operators import every_backend, paged, visible_rows


def small_integers(rng, *shape):
    """Scores from these are exact in any order and in BF16, and they often tie."""
    return rng.integers(-3, 4, shape).astype(np.float32)


@every_backend
@pytest.mark.parametrize(
    ("totals", "new", "heads", "width", "top_k", "page_size", "dtype"),
    [
        ([1, 7, 8, 9, 37], [1, 7, 8, 0, 5], 3, 5, 8, 8, np.float32),
        ([700, 90, 1300], [70, 1, 3], 37, 24, 40, 7, np.uint16),
        ([5000], [1], 32, 128, 600, 64, np.float32),
        ([30], [30], 1, 1, 4, 1, np.float32),
        ([5], [5], 2, 4, 100, 4, np.float32),
    ],
)
def test_exact_top_k_with_ties_to_the_lower_position(
    backend, totals, new, heads, width, top_k, page_size, dtype
):
    rng = np.random.default_rng(0)
    contexts = [small_integers(rng, total, width) for total in totals]
    pool, sequences = paged(rng, contexts, new, page_size, dtype)
    rows = sum(new) + 3 * (len(new) > 1)
    q, weights = small_integers(rng, rows, heads, width), small_integers(rng, rows, heads)
    expected = np.full((rows, top_k), -1)
    for t, keys in enumerate(visible_rows(contexts, new)):
        best = np.argsort(-(weights[t] @ np.maximum(q[t] @ keys.T, 0)), kind="stable")[:top_k]
        expected[t, : len(best)] = np.sort(best)
    np.testing.assert_array_equal(
        pk.select(q, weights, pool, sequences, top_k=top_k, backend=backend), expected
    )


@every_backend
def test_negative_scores_do_not_lose_to_hidden_positions_and_a_token_may_skip_itself(backend):
    keys = np.arange(1.0, 13.0, dtype=np.float32)[:, None]
    pool, sequences = paged(np.random.default_rng(0), [keys], [12], 5)
    ones = np.ones((12, 1), np.float32)
    picks = pk.select(ones[..., None], -ones, pool, sequences, top_k=3, backend=backend)
    assert picks.tolist() == [[0, -1, -1], [0, 1, -1]] + [[0, 1, 2]] * 10


@every_backend
@pytest.mark.parametrize("page_size", [1, 6, 8])
def test_pooled_keys_written_in_chunks_to_shuffled_pages(backend, page_size):
    rng, pooling = np.random.default_rng(1), pk.Pooling(4, page_size)
    keys, q, weights = (small_integers(rng, 37, *shape) for shape in ((5,), (3, 5), (3,)))
    pool = jnp.full((40, pooling.rows_per_page, 5), jnp.nan)
    table, picks = rng.permutation(40)[None], []
    for start in range(0, 37, 5):
        rows = np.minimum(np.arange(start, start + 5), 36)
        sequences = pk.Sequences([0, min(5, 37 - start)], [start], [0], table).checked()
        pool = pk.write_rows(pool, keys[rows], sequences, pooling)
        picks += pk.select(
            q[rows], weights[rows], pool, sequences, top_k=3, pooling=pooling, backend=backend
        ).tolist()
    for t in range(37):
        scores = weights[t] @ np.maximum(q[t] @ keys[3 : t + 1 : 4].T, 0)
        best = sorted(np.argsort(-scores, kind="stable")[:3])
        assert picks[t] == best + [-1] * (3 - len(best))
