"""Intervals and tests, against SciPy's and in seeded simulations."""

import math

import numpy as np
import pytest
from scipy import stats

import hla_jax
from hla_jax.evaluation import rows_needed
from hla_jax.evaluation.differences import paired_difference, rows_needed_for_mean, unpaired_difference
from hla_jax.evaluation.estimates import UNBOUNDED, Scores, Summary

RUNS = 600  # a coverage of 95% then has a standard error of 0.9 points


def scores(values, **options):
    return Scores([{}] * len(values), list(values), **options)


def losses(values, weights=None):
    return scores(values, weights=weights, transform=math.exp, is_share=False)


def outcomes(both, only_a, only_b, neither):
    a = [1] * both + [1] * only_a + [0] * only_b + [0] * neither
    return scores(a), scores([1] * both + [0] * only_a + [1] * only_b + [0] * neither)


@pytest.mark.parametrize(("right", "rows"), [(7, 10), (0, 10), (10, 10), (1, 1), (613, 1000)])
def test_an_accuracy_has_scipys_wilson_interval(right, rows):
    expected = tuple(stats.binomtest(right, rows).proportion_ci(method="wilson"))
    assert scores([True] * right + [False] * (rows - right)).interval == pytest.approx(expected)
    assert Summary.of_share(right / rows, rows).interval == pytest.approx(expected)


def test_a_mean_and_its_difference_have_scipys_t_interval_and_test():
    rng = np.random.default_rng(0)
    b = (a := rng.normal(3, 1, 12)) + rng.normal(0.05, 0.1, 12)
    assert losses(a).interval == pytest.approx(np.exp(stats.ttest_1samp(a, 0).confidence_interval()))
    test, found = stats.ttest_rel(b, a), paired_difference(*(scores(x, is_share=False) for x in (a, b)))
    assert (*found.interval, found.p_value) == pytest.approx((*test.confidence_interval(), test.pvalue))
    assert paired_difference(losses(a), losses(b)).p_value == pytest.approx(test.pvalue)


def test_partial_credit_nears_scipys_t_interval():
    a, b = np.random.default_rng(0).binomial(8, 0.6, (2, 400)) / 8
    assert scores(a).interval == pytest.approx(tuple(stats.ttest_1samp(a, 0).confidence_interval()), abs=5e-4)
    test, found = stats.ttest_rel(b, a), paired_difference(scores(a), scores(b))
    assert (*found.interval, found.p_value) == pytest.approx((*test.confidence_interval(), test.pvalue))


def test_a_weighted_mean_agrees_with_scipys_bootstrap():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(2, 0.5, 300), rng.integers(1, 100, 300)

    def perplexity(x, w, axis):
        return np.exp((x * w).sum(axis) / w.sum(axis))

    expected = stats.bootstrap((values, weights), perplexity, paired=True, n_resamples=2000, rng=rng)
    assert losses(values, weights).interval == pytest.approx(tuple(expected.confidence_interval), rel=0.005)


def test_right_or_wrong_rows_get_mcnemars_exact_test():
    """The table and its interval are from Fagerland, Lydersen and Laake (Statistics in Medicine, 2014)."""
    found = paired_difference(*outcomes(1, 7, 1, 12))
    assert found.difference == pytest.approx(-6 / 21)
    assert found.p_value == pytest.approx(2 * stats.binom.cdf(1, 8, 0.5))
    assert found.interval == pytest.approx((-0.508, -0.013), abs=5e-4)


@pytest.mark.parametrize("changes", [[-0.5, -0.25, -0.25, -0.75, -0.5, -0.25], [0.01] * 8 + [-0.9]])
def test_a_few_changes_in_partial_credit_get_scipys_permutation_test(changes):
    """A test of signs alone would find that the second case gains, although its mean falls."""
    found = paired_difference(scores([0.95] * 12), scores(0.95 + np.pad(changes, (0, 12 - len(changes)))))
    expected = stats.permutation_test([changes], np.mean, permutation_type="samples")
    assert found.p_value == pytest.approx(expected.pvalue)


def test_intervals_of_few_shares_have_width_and_stay_in_range():
    rng = np.random.default_rng(0)
    for rows in [1, 2, 3, 5, 12] * 30:
        a, b = (scores(x) for x in rng.integers(0, rng.integers(2, 6), (2, rows)) / 4)
        (low, high), (least, most) = a.interval, Summary.of_share(a.value, rows).interval
        assert 0 <= least <= low <= a.value <= high <= most <= 1 and low < high
        difference, (low, high), p_value, _ = paired_difference(a, b)
        assert -1 <= low <= difference <= high <= 1 and low < high and 0 < p_value <= 1


def test_a_perplexitys_interval_takes_the_side_that_its_test_shows():
    rng, shown = np.random.default_rng(0), set()
    for _ in range(100):
        b = (a := rng.normal(5, 1.5, 4)) + rng.normal(0.1, 0.05, 4)
        _, (low, _), p_value, _ = paired_difference(losses(a), losses(b))
        assert low >= 0 if p_value < 0.05 else low <= 0
        shown.add(p_value < 0.05)
    assert shown == {True, False}


def test_the_same_totals_under_other_weights_do_not_differ():
    """Earlier folders weight a window's bits by its tokens, and later ones by its bytes."""
    totals, sizes = np.array([90.0, 120, 100, 70]), np.array([40, 60, 55, 45])
    a, b = scores(totals / 50, is_share=False), scores(totals / sizes, weights=list(sizes), is_share=False)
    assert paired_difference(a, b).interval == pytest.approx((0, 0), abs=1e-12)


@pytest.mark.parametrize("rows", [10, 30])
def test_a_small_run_allows_for_a_large_loss_that_it_did_not_meet(rows):
    rng = np.random.default_rng(0)
    runs = rng.uniform(0.9, 1, (200, rows)) * (rng.random((200, rows)) < 0.95)
    assert (
        np.mean([low <= 0.95 * 0.95 <= high for low, high in (scores(run).interval for run in runs)]) > 0.95
    )


def test_equal_runs_do_not_claim_certainty():
    found = paired_difference(*outcomes(7, 0, 0, 3))
    assert (found.difference, found.p_value) == (0, 1) and found.interval[0] < -0.2 < 0.2 < found.interval[1]
    assert scores([0.5] * 10).interval == pytest.approx(Summary.of_share(0.5, 10).interval)


def test_one_row_has_no_spread():
    assert losses([2.0]).interval == (0, math.inf) and Summary.of_median([1, 2, 3]).interval == UNBOUNDED
    assert paired_difference(losses([2.0]), losses([3.0]))[1:3] == (UNBOUNDED, 1)


def test_the_unpaired_difference_is_newcombes():
    """The example is the first of Newcombe (Statistics in Medicine, 1998)."""
    found = unpaired_difference(Summary.of_share(48 / 80, 80), Summary.of_share(56 / 70, 70))
    assert found.interval == pytest.approx((0.0524, 0.3339), abs=1e-4) and found.p_value < 0.05


def accuracy(rng):
    truth = rng.uniform(0.05, 0.95)
    return scores(rng.random(30) < truth).interval, truth


def mean_of_samples(rng):
    """A question's 8 samples are alike, so treating them as independent would cover far less."""
    return scores(rng.binomial(8, rng.beta(1, 0.5, 40)) / 8).interval, 2 / 3


def perplexity(rng):
    return losses(rng.normal(3, 0.4, 25), rng.integers(500, 2000, 25)).interval, math.exp(3)


def paired_accuracy(rng):
    return paired_difference(*outcomes(*rng.multinomial(200, [0.6, 0.08, 0.03, 0.29]))).interval, -0.05


def paired_samples(rng):
    chances = rng.beta(1, 0.5, 60)
    a, b = (scores(rng.binomial(4, chances * kept) / 4) for kept in (1, 0.9))
    return paired_difference(a, b).interval, -0.1 * 2 / 3


def paired_perplexity(rng):
    b = (a := rng.normal(3, 0.4, 25)) + rng.normal(0.05, 0.02, 25)
    return paired_difference(losses(a), losses(b)).interval, math.exp(3.05) - math.exp(3)


@pytest.mark.parametrize(
    "experiment", [accuracy, mean_of_samples, perplexity, paired_accuracy, paired_samples, paired_perplexity]
)
def test_intervals_cover_the_truth_95_times_in_100(experiment):
    rng = np.random.default_rng(0)
    runs = [experiment(rng) for _ in range(RUNS)]
    assert 0.925 <= np.mean([low <= truth <= high for (low, high), truth in runs]) <= 0.975


@pytest.mark.parametrize(("difference", "flipped"), [(0.05, 0.1), (0.1, 0.4), (0.01, 0.05)])
def test_the_rows_needed_show_the_difference_four_times_in_five(difference, flipped):
    chances = (flipped + difference) / 2, (flipped - difference) / 2, 1 - flipped
    counts = np.random.default_rng(0).multinomial(rows_needed(difference, flipped), chances, 10_000)[:, :2]
    assert 0.78 < np.mean(2 * stats.binom.cdf(counts.min(1), counts.sum(1), 0.5) < 0.05) < 0.83


def test_the_rows_needed_for_a_mean_have_the_t_tests_power():
    def power(rows):
        return stats.nct.sf(stats.t.ppf(0.975, rows - 1), rows - 1, 0.25 * math.sqrt(rows))

    assert power(rows := rows_needed_for_mean(0.5, 4.0, 0.9)) >= 0.9 > power(rows - 2)


@pytest.mark.parametrize(
    "arguments", [(0, 0.1), (5, 0.1), (0.2, 0.1), ("1%", 0.1), (0.01, 0.1, 80), (math.nan, 1)]
)
def test_impossible_questions_about_rows_are_refused(arguments):
    with pytest.raises(hla_jax.ConfigError, match="must be"):
        rows_needed(*arguments)
