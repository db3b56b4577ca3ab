"""A metric's 95% confidence interval, from the scores of its rows."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

Interval = tuple[float, float]
CONFIDENCE, UNBOUNDED = 0.95, (-math.inf, math.inf)
Z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


@dataclasses.dataclass(frozen=True)
class Scores:
    """A metric that is the mean of independent rows' values, or a monotonic function of that mean."""

    rows: Sequence[dict[str, Any]]
    values: Sequence[float]
    weights: Sequence[float] | None = None
    """They make it a weighted mean, as a window's loss per token is weighted by its tokens."""
    transform: Callable[[float], float] = float
    is_share: bool = True
    """Whether values lie from 0 to 1, as those of an accuracy do and losses do not."""

    @functools.cached_property
    def mean(self) -> float:
        return float(np.average(np.asarray(self.values, float), weights=self.weights))

    @property
    def value(self) -> float:
        return self.transform(self.mean)

    @property
    def is_binary(self) -> bool:
        """Whether each row is simply right or wrong, and all count the same."""
        is_even = self.weights is None or len(set(self.weights)) == 1
        return self.is_share and is_even and set(self.values) <= {0, 1}

    @property
    def deviations(self) -> Float[np.ndarray, " rows"]:
        """Each row's pull on the mean. Their standard error is the mean's, also with weights."""
        return (np.asarray(self.values, float) - self.mean) * self.relative_weights

    @property
    def interval(self) -> Interval:
        if self.is_share:
            ends = wilson_interval(self.mean, self._effective_rows())
        else:
            margin = t_margin(self.deviations)
            ends = self.mean - margin, self.mean + margin
        low, high = sorted(map(self.transform, ends))
        return low, high

    @property
    def contributions(self) -> Float[np.ndarray, " rows"]:
        """The values times their weights, scaled so that their plain mean is `mean`."""
        return np.asarray(self.values, float) * self.relative_weights

    def weighted_as(self, other: "Scores") -> "Scores":
        """Returns the same contributions under the other run's weights, so that the weights cancel."""
        if np.array_equal(self.relative_weights, other.relative_weights):
            return self
        values = self.contributions / other.relative_weights
        return dataclasses.replace(self, values=values.tolist(), weights=other.weights)

    def reordered(self, places: Sequence[int]) -> "Scores":
        rows, values = [self.rows[at] for at in places], [self.values[at] for at in places]
        weights = None if self.weights is None else [self.weights[at] for at in places]
        return dataclasses.replace(self, rows=rows, values=values, weights=weights)

    def _effective_rows(self) -> float:
        """Returns how many right-or-wrong rows would be as precise as these (Korn and Graubard, 1998).

        Student's interval would leave 0 to 1, and would have no width where all rows score the same.
        """
        rows = float(len(self.values) / np.mean(self.relative_weights**2))
        if self.is_binary or np.ptp(np.asarray(self.values, float)) < 1e-12:
            return rows
        # A small run may have missed a rare large loss, so the spread allows for one row at the far end.
        variance = (t_margin(self.deviations) / Z) ** 2 + (max(self.mean, 1 - self.mean) / rows) ** 2
        # No shares vary more than right-or-wrong ones do, so they never count as fewer rows.
        return max(rows, self.mean * (1 - self.mean) / variance)

    @property
    def relative_weights(self) -> Float[np.ndarray, " rows"]:
        weights = np.ones(len(self.values)) if self.weights is None else np.asarray(self.weights, float)
        return weights / weights.mean()


@dataclasses.dataclass(frozen=True)
class Summary:
    """A metric that is not a mean of rows, or whose rows were not kept. It cannot be paired."""

    value: float
    interval: Interval = UNBOUNDED

    @classmethod
    def of_share(cls, value: float, rows: int) -> "Summary":
        return cls(value, wilson_interval(value, rows))

    @classmethod
    def of_standard_error(cls, value: float, error: float) -> "Summary":
        return cls(value, (value - Z * error, value + Z * error))

    @classmethod
    def of_median(cls, values: Sequence[float]) -> "Summary":
        """The interval lies between two of the values, so it takes at least 6."""
        from scipy import stats

        low, high = stats.quantile_test(values, p=0.5).confidence_interval(CONFIDENCE)
        return cls(statistics.median(values), UNBOUNDED if math.isnan(low) else (float(low), float(high)))


Estimate = Scores | Summary


def wilson_interval(share: float, rows: float) -> Interval:
    """Returns Wilson's score interval. Unlike SciPy's, it takes a number of rows that is not whole."""
    centre = (share * rows + Z**2 / 2) / (rows + Z**2)
    margin = Z * math.sqrt(max(share * (1 - share), 0) * rows + Z**2 / 4) / (rows + Z**2)
    # Rounding must not leave a share of 0 or 1 outside its own interval.
    low = max(centre - margin, 0.0) if share > 0 else 0.0
    high = min(centre + margin, 1.0) if share < 1 else 1.0
    return low, high


def t_margin(values: Float[np.ndarray, " rows"]) -> float:
    """Returns half the width of Student's interval for the mean. One value says nothing of the spread."""
    from scipy import stats  # it takes half a second to import

    if len(values) < 2 or not np.isfinite(values).all():
        return math.inf
    quantile = stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1)
    return float(quantile * values.std(ddof=1) / math.sqrt(len(values)))


def format_number(value: float, sign: str = "") -> str:
    """Formats a count whole, and another number to 4 decimals. `sign` may be "+"."""
    if isinstance(value, int):
        return f"{value:{sign},}"
    return f"{value:{sign}.1e}" if 0 < abs(value) < 5e-5 or abs(value) > 1e12 else f"{value:{sign},.4f}"


def format_interval(interval: Interval, form: Callable[[float], str] = format_number) -> str:
    return " to ".join(map(form, interval)) if all(map(math.isfinite, interval)) else "unknown"
