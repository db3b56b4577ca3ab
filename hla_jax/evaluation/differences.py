"""The difference between two runs' values of a metric, with its 95% interval and p-value."""

import itertools
import math
import statistics
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from hla_jax.errors import ConfigError, brief, is_number
from hla_jax.evaluation.estimates import UNBOUNDED, Estimate, Interval, Scores, Z, t_margin

SIGNIFICANCE, _FEW_CHANGED_ROWS = 0.05, 10
Rows = Float[np.ndarray, " rows"]


class Difference(NamedTuple):
    """The second run's value minus the first's."""

    difference: float
    interval: Interval
    p_value: float
    """Two-sided, for the hypothesis that the runs do not differ."""
    variance: float | None = None
    """That of one row's difference. It is None if the rows were not paired."""


def paired_difference(a: Scores, b: Scores) -> Difference:
    """Compares the scores of the same rows, in the same order.

    Shares get an exact test if their changes say little of their spread. For right-or-wrong rows that is
    McNemar's. All others get the paired t-test.
    """
    difference, a = b.value - a.value, a.weighted_as(b)
    if not math.isfinite(difference):
        return Difference(difference, UNBOUNDED, math.nan, math.inf)
    # The rows' differences on the scale of the means, which is tested, and on that of the metric.
    changes = b.deviations - a.deviations + (b.mean - a.mean)
    spread = _slope(b) * b.deviations - _slope(a) * a.deviations
    row_changes = b.contributions - a.contributions
    is_share = a.is_share and b.is_share
    if is_share and _needs_exact_test(row_changes):
        p_value, (low, high) = _sign_flip_test(row_changes), _bonett_price_interval(row_changes)
    else:
        p_value = _t_test(changes) if row_changes.any() else 1.0
        low, high = _t_interval(difference, spread, p_value)
    if is_share:
        low, high = max(low, -1.0), min(high, 1.0)
    variance = float(spread.var(ddof=1)) if len(spread) > 1 else math.inf
    return Difference(difference, (min(low, difference), max(high, difference)), p_value, variance)


def unpaired_difference(a: Estimate, b: Estimate) -> Difference:
    """Compares two estimates by their intervals alone, as if they were independent (Newcombe, 1998)."""
    difference, (a_low, a_high), (b_low, b_high) = b.value - a.value, a.interval, b.interval
    below = math.hypot(b.value - b_low, a_high - a.value)
    above = math.hypot(b_high - b.value, a.value - a_low)
    if not (math.isfinite(below) and math.isfinite(above)):
        return Difference(difference, UNBOUNDED, 1.0 if math.isfinite(difference) else math.nan)
    towards_zero = below if difference > 0 else above
    z = Z * abs(difference) / towards_zero if towards_zero else 0.0
    return Difference(
        difference, (difference - below, difference + above), 2 * statistics.NormalDist().cdf(-z)
    )


def rows_needed(difference: float, flipped: float, power: float = 0.8) -> int:
    """Returns how many right-or-wrong rows `compare` needs to show a difference in accuracy, with p < 0.05.

    difference: the true difference, such as 0.01 for one point.
    flipped: the share of rows that are right in one run and wrong in the other.
    power: the chance of showing it.
    """
    require_detectable(difference, power, is_share=True)
    if not is_number(flipped) or not abs(difference) <= flipped <= 1:
        raise ConfigError(f"flipped must be a share from {abs(difference):g} to 1, not {brief(flipped)}")
    # Connor (1987). The exact test is a little more cautious, which the last term allows for.
    spread = Z * math.sqrt(flipped) + _normal_quantile(power) * math.sqrt(flipped - difference**2)
    return math.ceil((spread / difference) ** 2 + 1.5 / abs(difference))


def rows_needed_for_mean(difference: float, variance: float, power: float) -> int:
    """Returns the same for the paired t-test, from the variance of a row's difference (Guenther, 1981)."""
    return max(2, math.ceil(variance * ((Z + _normal_quantile(power)) / difference) ** 2 + Z**2 / 2))


def require_detectable(difference: float, power: float, is_share: bool) -> None:
    if not is_number(difference) or not 1e-12 <= abs(difference) <= (1 if is_share else 1e100):
        wanted = "a share above 0, such as 0.01 for one point" if is_share else "a number above 0"
        raise ConfigError(f"the difference to detect must be {wanted}, not {brief(difference)}")
    if not is_number(power) or not 0.5 <= power < 1:
        raise ConfigError(f"power must be at least 0.5 and below 1, not {brief(power)}")


def _normal_quantile(probability: float) -> float:
    return statistics.NormalDist().inv_cdf(probability)


def _have_one_size(changes: Rows) -> bool:
    sizes = np.abs(changes[changes != 0])
    return bool(np.allclose(sizes, sizes[:1], rtol=1e-9, atol=0))


def _needs_exact_test(changes: Rows) -> bool:
    """Whether only a few of the rows changed, or all that did changed by as much."""
    changed = int(np.count_nonzero(changes))
    return changed < min(_FEW_CHANGED_ROWS, len(changes)) or _have_one_size(changes)


def _sign_flip_test(changes: Rows) -> float:
    """Returns the chance of so large a total if each change were as likely to go either way."""
    from scipy import stats

    changed = changes[changes != 0]
    if _have_one_size(changed):
        return float(stats.binomtest(int((changed > 0).sum()), len(changed)).pvalue) if len(changed) else 1.0
    totals = np.array(list(itertools.product((-1, 1), repeat=len(changed)))) @ changed
    return float(np.mean(np.abs(totals) >= abs(changed.sum()) - 1e-12))


def _t_test(changes: Rows) -> float:
    from scipy import stats

    if np.allclose(changes, changes[0], rtol=1e-9, atol=0):  # the t-test would divide by 0
        return _sign_flip_test(np.sign(changes))
    return float(stats.ttest_1samp(changes, 0).pvalue)


def _t_interval(difference: float, spread: Rows, p_value: float) -> Interval:
    """Returns Student's interval, on the side of 0 that the test shows, or up to 0 if it shows none.

    They can disagree for a function of the mean, whose interval is only approximate.
    """
    margin = t_margin(spread)
    low, high = difference - margin, difference + margin
    if p_value >= SIGNIFICANCE:
        return min(low, 0.0), max(high, 0.0)
    return (max(low, 0.0), high) if difference > 0 else (low, min(high, 0.0))


def _bonett_price_interval(changes: Rows) -> Interval:
    """Adds a row that gains and one that loses, and takes the normal interval (Bonett and Price, 2012).

    Without them, a few changed rows would give too narrow an interval, and none would give no width.
    """
    # Their size is that of a usual change, which is taken to be from right to wrong until some are seen.
    step = float(np.append(np.abs(changes[changes != 0]), 1).mean())
    padded = np.append(changes, [step, -step])
    margin = Z * padded.std() / math.sqrt(len(padded))
    return float(padded.mean() - margin), float(padded.mean() + margin)


def _slope(scores: Scores) -> float:
    """Returns the derivative of the metric by the mean, for the delta method."""
    if scores.transform is float:
        return 1.0
    step = 1e-6 * max(abs(scores.mean), 1.0)
    return (scores.transform(scores.mean + step) - scores.transform(scores.mean - step)) / (2 * step)
