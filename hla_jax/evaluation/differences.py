"""The difference between two runs' values of a metric, with its 95% interval and p-value."""

import math
import statistics
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from hla_jax.errors import ConfigError, brief, is_number
from hla_jax.evaluation.estimates import UNBOUNDED, Estimate, Interval, Scores, Z, t_margin

_FEW_CHANGED_ROWS = 10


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

    Right-or-wrong rows get McNemar's exact test, which is the sign test. So do shares of which only a few
    changed, since their spread is then unknown. All others get the paired t-test.
    """
    difference = b.value - a.value
    # The rows' differences on the scale of the means, which is tested, and on that of the metric.
    changes = b.deviations - a.deviations + (b.mean - a.mean)
    spread = _slope(b) * b.deviations - _slope(a) * a.deviations
    signs = np.sign(np.subtract(b.values, a.values, dtype=float))
    has_few_changes = np.count_nonzero(signs) < min(_FEW_CHANGED_ROWS, len(signs))
    if (a.is_binary and b.is_binary) or (a.is_share and b.is_share and has_few_changes):
        p_value = _sign_test(signs)
        low, high = sorted(end * _slope(a) for end in _bonett_price_interval(changes, signs != 0))
    else:
        p_value = _t_test(changes) if signs.any() or b.mean != a.mean else 1.0
        low, high = difference - (margin := t_margin(spread)), difference + margin
    variance = float(spread.var(ddof=1)) if len(spread) > 1 else math.inf
    return Difference(difference, (min(low, difference), max(high, difference)), p_value, variance)


def unpaired_difference(a: Estimate, b: Estimate) -> Difference:
    """Compares two estimates by their intervals alone, as if they were independent (Newcombe, 1998)."""
    difference, (a_low, a_high), (b_low, b_high) = b.value - a.value, a.interval, b.interval
    below = math.hypot(b.value - b_low, a_high - a.value)
    above = math.hypot(b_high - b.value, a.value - a_low)
    if not (math.isfinite(below) and math.isfinite(above)):
        return Difference(difference, UNBOUNDED, 1.0)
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


def _sign_test(signs: Float[np.ndarray, " rows"]) -> float:
    from scipy import stats

    changed = int(np.count_nonzero(signs))
    return float(stats.binomtest(int((signs > 0).sum()), changed).pvalue) if changed else 1.0


def _t_test(changes: Float[np.ndarray, " rows"]) -> float:
    from scipy import stats

    if not np.isfinite(changes).all():
        return math.nan
    if np.allclose(changes, changes[0], rtol=1e-9, atol=0):  # the t-test would divide by 0
        return _sign_test(np.sign(changes))
    return float(stats.ttest_1samp(changes, 0).pvalue)


def _bonett_price_interval(
    changes: Float[np.ndarray, " rows"], is_changed: Bool[np.ndarray, " rows"]
) -> Interval:
    """Adds a row that gains and one that loses, and takes the normal interval (Bonett and Price, 2012).

    Without them, a few changed rows would give too narrow an interval, and none would give no width.
    """
    # Their size is that of a usual change, which is taken to be from right to wrong until some are seen.
    step = float(np.append(np.abs(changes[is_changed]), 1).mean())
    padded = np.append(changes, [step, -step])
    margin = Z * padded.std() / math.sqrt(len(padded))
    return max(float(padded.mean() - margin), -1.0), min(float(padded.mean() + margin), 1.0)


def _slope(scores: Scores) -> float:
    """Returns the derivative of the metric by the mean, for the delta method."""
    if scores.transform is float:
        return 1.0
    step = 1e-6 * max(abs(scores.mean), 1.0)
    return (scores.transform(scores.mean + step) - scores.transform(scores.mean - step)) / (2 * step)
