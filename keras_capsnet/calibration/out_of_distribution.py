"""Class-conditional Mahalanobis distances at several feature levels (Lee et al., 2018), as a conformal p-value."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from keras import ops

from keras_capsnet.calibration.mahalanobis import MahalanobisDistance, Rows
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.support import arguments

FAMILIARITY_THRESHOLD = 0.01  # by default, an input below it is not `known`

# The variance of a class's log distances is the larger of two estimates, with a prior of this many examples each: that
# of all classes, and a wide one, because the distances under a poorly estimated covariance vary more.
_POOLED_PRIOR_EXAMPLES, _WIDE_PRIOR_EXAMPLES, _WIDE_STD = 20, 2, 0.5
_SMALL_CLASS_INFLATION = 4  # the variance of a class of n examples is multiplied by 1 + this / n
_SINGLE_EXAMPLE_MARGIN = np.log(4)  # added to the mean of all classes where that of a class cannot be cross-validated
_TAIL_COUNT = 20

type Features = dict[str, Tensor]  # (batch, n) for each level


class Level(NamedTuple):
    """The options of `MahalanobisDistance.fit` for one feature level."""

    total_rank: int
    is_isotropic: bool


def validate_known_threshold(value: Any) -> float:
    return arguments.validate_number("known_threshold", value, min_value=1e-5, max_value=0.5)


@dataclass(frozen=True, eq=False)
class AnomalyDetector:
    """Standardizes the log distance of each level within the predicted class, and takes the maximum over the levels.

    Attributes:
        distances: The distance of each level, in alphabetical order.
        moments: (2, num_classes, num_levels): the mean and the standard deviation of the log distances.
        knots: (2, n): increasing anomaly scores, and the fraction of in-distribution examples above each.
    """

    distances: dict[str, MahalanobisDistance]
    moments: np.ndarray
    knots: np.ndarray

    @classmethod
    def fit(
        cls, features: Features, rows: Rows, quantile_weights: np.ndarray, num_classes: int, levels: dict[str, Level]
    ) -> tuple[Self, np.ndarray]:
        """Return the detector, and the cross-validated anomaly score (N,) of each row, which may be NaN.

        `quantile_weights` (N,) replaces the weights of `rows` in the distribution of the scores.
        """
        fitted = {
            name: MahalanobisDistance.fit(features[name], rows, num_classes, *levels[name]) for name in sorted(levels)
        }
        log_distances = np.stack([held_out for _, held_out in fitted.values()], axis=1)
        is_scored = ~np.isnan(log_distances[:, 0])
        weights = quantile_weights * is_scored
        means, stds, counts = _estimate_moments(np.nan_to_num(log_distances), rows.classes, weights, num_classes)
        scores = np.max((log_distances - means[rows.classes]) / stds[rows.classes], axis=1)
        knots = _fit_knots(_resample_scores(scores[weights > 0], weights[weights > 0]))
        stds = stds * np.sqrt(1 + _SMALL_CLASS_INFLATION / np.maximum(counts, 1))
        distances = {name: distance for name, (distance, _) in fitted.items()}
        return cls(distances, np.array([means, stds], "float32"), knots), scores

    def compute_level_scores(self, features: Features, classes: Tensor) -> Tensor:
        """Return (batch, num_levels): how many standard deviations an input lies beyond the one-hot `classes`."""
        means, stds = (classes @ ops.convert_to_tensor(each) for each in self.moments)
        log_distances = [distance(features[name], classes) for name, distance in self.distances.items()]
        return (ops.stack(log_distances, axis=1) - means) / stds

    def compute_anomaly_score(self, features: Features, classes: Tensor) -> Tensor:
        return ops.max(self.compute_level_scores(features, classes), axis=1)

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {"class_moments": self.moments, "knots": self.knots}
        for name, distance in self.distances.items():
            arrays |= distance.to_arrays(name)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        names = sorted(key.removesuffix("_directions") for key in arrays if key.endswith("_directions"))
        distances = {name: MahalanobisDistance.from_arrays(arrays, name) for name in names}
        return cls(distances, arrays["class_moments"], arrays["knots"])


def compute_ramps(values: Tensor, knots: np.ndarray) -> Tensor:
    """Return (batch, len(knots) - 1): a ramp of `values` (batch,) from 1 down to 0 between each pair of knots."""
    ends, widths = map(ops.convert_to_tensor, (knots[1:], np.diff(knots)))
    return ops.clip((ends - ops.expand_dims(values, 1)) / widths, 0, 1)


def compute_familiarity(anomaly_scores: Tensor, knots: np.ndarray) -> Tensor:
    """Return (batch,): the piecewise linear function through the `knots` of a detector."""
    levels, fractions = knots
    heights = ops.convert_to_tensor(-np.diff(fractions))
    return ops.minimum(ops.sum(compute_ramps(anomaly_scores, levels) * heights, axis=1), 1)


def _estimate_moments(
    values: np.ndarray, classes: np.ndarray, weights: np.ndarray, num_classes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean and standard deviation (num_classes, k) of `values` (N, k), and counts (num_classes, 1)."""

    def sum_by_class(columns: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(classes, weights * column, num_classes) for column in columns.T], axis=1)

    counts, totals = sum_by_class(np.ones((len(values), 1))), sum_by_class(values)
    fallback = totals.sum(axis=0) / max(counts.sum(), 1) + _SINGLE_EXAMPLE_MARGIN
    means = np.where(counts > 0, totals / np.maximum(counts, 1e-9), fallback)
    squares, degrees_of_freedom = sum_by_class((values - means[classes]) ** 2), np.maximum(counts - 1, 0)
    pooled = squares.sum(axis=0) / max(degrees_of_freedom.sum(), 1)
    priors = (_POOLED_PRIOR_EXAMPLES, pooled), (_WIDE_PRIOR_EXAMPLES, _WIDE_STD**2)
    variances = np.maximum(*((squares + count * prior) / (degrees_of_freedom + count) for count, prior in priors))
    return means, np.sqrt(variances), counts


def _resample_scores(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return as many quantiles of the weighted `scores` as there are examples, since views are not independent."""
    order, count = np.argsort(scores), round(weights.sum())
    if count < 4:  # too few for a tail, so assume standard normal scores
        return np.array([-1.0, -0.3, 0.3, 1.0])
    positions = np.cumsum(weights[order]) - weights[order] / 2
    return np.interp((np.arange(count) + 0.5) * weights.sum() / count, positions, scores[order])


def _fit_knots(anomaly_scores: np.ndarray) -> np.ndarray:
    """Return the empirical quantiles, and beyond the highest few an exponential tail of uncertain scale.

    Without the tail, fewer than a hundred examples would reject either nothing or more than 1%.
    """
    descending, count = np.sort(anomaly_scores)[::-1], len(anomaly_scores)
    tail_count = min(count // 4, _TAIL_COUNT)
    threshold, tail_fraction = descending[tail_count], (tail_count + 1) / (count + 1)
    body = np.unique([*np.linspace(tail_fraction, 1, 32), *np.geomspace(tail_fraction, 1, 32)])[::-1]
    tail = np.geomspace(tail_fraction, 1e-6, 32)[1:]
    excess = max(np.sum(descending[:tail_count] - threshold), 0.05 * tail_count)
    levels = [
        *np.interp(body * (count + 1) - 1, np.arange(count), descending),
        *threshold + excess * ((tail_fraction / tail) ** (1 / tail_count) - 1),
    ]
    levels = np.array(levels) + 1e-4 * np.arange(len(levels))  # so that ties give no ramp of zero width
    return np.array([levels, [*body, *tail[:-1], 0]], "float32")
