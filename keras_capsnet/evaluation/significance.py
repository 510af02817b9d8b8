"""The significance of a paired difference between two models, over folds or seeds."""

from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.sparse
import scipy.stats

SIGNIFICANCE_LEVEL = 0.05  # of every test
CONFIDENCE = f"{1 - SIGNIFICANCE_LEVEL:.0%}"  # of every confidence interval
_MIN_P_VALUE = 1e-6


class Difference(NamedTuple):
    """A difference in a metric, with a confidence interval that excludes 0 exactly if it is significant."""

    value: float
    low: float
    high: float
    p: float

    @property
    def is_significant(self) -> bool:
        return self.p <= SIGNIFICANCE_LEVEL


def estimate_difference(
    value: float,
    center: float,
    variance: float,
    group_count: int,
    run_residuals: np.ndarray,
    is_cross_validation: bool,
    max_magnitude: float,
) -> Difference:
    """Return the interval and the p-value of a difference, with the variance between training runs added.

    For folds, the variance has the correction of Nadeau and Bengio (2003) for overlapping training sets.

    Args:
        value: The observed difference.
        center: The center of its interval.
        variance: Its variance due to the sample of test examples.
        group_count: The number of independent groups among those.
        run_residuals: Each fold's or seed's contribution to `value`, minus the expected one.
        is_cross_validation: Whether the runs are folds. Their different examples then explain `variance` of their own.
        max_magnitude: The largest possible difference.
    """
    if group_count < 2:
        return Difference(value, -max_magnitude, max_magnitude, 1.0)
    run_count = len(run_residuals)
    run_variance = np.square(run_residuals).sum() * run_count / max(run_count - 1, 1)
    if is_cross_validation:
        run_variance = max(run_variance - variance, 0)
        variance *= 1 + run_count / max(run_count - 1, 1)

    def compute_radius(level: float) -> float:
        """Use a separate t quantile for each variance, which is conservative with few degrees of freedom."""
        quantiles = scipy.stats.t.isf(level / 2, [group_count - 1, max(run_count - 1, 1)])
        return float(np.sqrt(np.square(quantiles) @ [variance, run_variance]))

    radius, p = compute_radius(SIGNIFICANCE_LEVEL), _MIN_P_VALUE if center else 1.0
    if compute_radius(_MIN_P_VALUE) > abs(center):
        p = scipy.optimize.brentq(lambda level: compute_radius(level) - abs(center) - 1e-12 * radius, _MIN_P_VALUE, 1)
    low, high = max(min(center - radius, value), -max_magnitude), min(max(center + radius, value), max_magnitude)
    return Difference(value, low, high, round(p, 9))


def sum_by_index(indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the sum of the rows of `values` that have each index."""
    return scipy.sparse.csr_array((np.ones(len(indices)), (indices, np.arange(len(indices))))) @ values
