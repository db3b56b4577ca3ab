"""Offloaded pages of low rank, which trade exactness for memory."""

import numpy as np

from hla_jax.cache.tiers.cold_pages import Tiers
from hla_jax.cache.tiers.counts import TierCounts
from hla_jax.cache.tiers.low_rank import LowRankPages

from support.caching import TIERS
from support.checkpoints import load_small, random_ids, within

IDS = random_ids(0, 200)


def test_a_full_page_is_its_best_approximation_and_an_unfinished_one_is_exact():
    pages = LowRankPages(4, (16, 2, 12), np.float32, Tiers(4, None, True, True, 3), TierCounts())
    rows = np.random.default_rng(0).standard_normal((21, 2, 12), np.float32)
    numbers = np.r_[32:48, 0:5]
    for part in slice(7), slice(7, None):
        pages.write(numbers[part], rows[part])
    left, sizes, right = np.linalg.svd(rows[:16].reshape(16, 24))
    within(pages.read(numbers[:16]).reshape(16, 24), left[:, :3] * sizes[:3] @ right[:3], 1e-5)
    np.testing.assert_array_equal(pages.read(numbers[16:]), rows[16:])


def test_low_rank_pages_lose_only_what_lies_beyond_the_rank(demo_folder):
    """With attention as the first layer, a page's rank is the number of its distinct tokens."""
    exact, cut = (load_small(demo_folder, layers="3:4", **own) for own in ({}, TIERS | {"cold_rank": 2}))
    within(cut.logits(two_kinds := random_ids(0, 200, 2)), exact.logits(two_kinds))
    assert cut.stats.tiers["host"].hits > 0
    assert np.abs(cut.logits(IDS) - exact.logits(IDS)).max() > 0.01
