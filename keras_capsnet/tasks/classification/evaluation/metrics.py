"""Classification metrics, with confidence intervals that treat each group as one independent observation."""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.stats
import sklearn.metrics

from keras_capsnet.evaluation.significance import SIGNIFICANCE_LEVEL
from keras_capsnet.tasks.classification.target import ClassTarget

METRIC_TITLES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "auc": "AUC",
    "macro_f1": "Macro F1",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
}
_CALIBRATION_BIN_COUNT = 15
_MIN_JACKKNIFE_BLOCKS, _MAX_JACKKNIFE_BLOCKS = 10, 200
_JACKKNIFE_BUDGET = 2 * 10**7  # array elements processed over all blocks


@dataclass(frozen=True, eq=False)
class LabeledPredictions:
    """The predictions of one model, with the true labels.

    Attributes:
        y_true: Boolean one-hot or multi-hot labels, of shape `(num_examples, num_classes)`.
        y_pred: The predicted classes, in the same form.
        probabilities: The predicted probabilities, of the same shape.
        multi_label: Whether an example can have any number of classes.
    """

    y_true: np.ndarray
    y_pred: np.ndarray
    probabilities: np.ndarray
    multi_label: bool

    @classmethod
    def from_scores(
        cls, target: ClassTarget, labels: np.ndarray, scores: np.ndarray, probabilities: np.ndarray
    ) -> Self:
        return cls(target.find_present(labels), target.find_predicted(scores), probabilities, target.multi_label)

    def take(self, rows: np.ndarray) -> Self:
        """Return the examples that `rows` selects, as indices or as a mask."""
        return type(self)(self.y_true[rows], self.y_pred[rows], self.probabilities[rows], self.multi_label)

    @property
    def is_binary(self) -> bool:
        """Whether there are two exclusive classes. If so, class 1 is the positive class."""
        return self.y_true.shape[1] == 2 and not self.multi_label

    @property
    def is_correct(self) -> np.ndarray:
        """For each example, whether the prediction matches the label in every class."""
        return (self.y_true == self.y_pred).all(axis=1)


def compute_class_metrics(predictions: LabeledPredictions) -> dict[str, np.ndarray]:
    """Return one-vs-rest metrics for each class. A metric that is undefined on these examples is NaN."""
    with sklearn.config_context(skip_parameter_validation=True):
        matrices = sklearn.metrics.multilabel_confusion_matrix(predictions.y_true, predictions.y_pred)
    true_negatives, false_positives, false_negatives, true_positives = matrices.reshape(-1, 4).T
    positives, negatives = true_positives + false_negatives, true_negatives + false_positives
    ranks = scipy.stats.rankdata(predictions.probabilities, axis=0)
    rank_sums = ranks.sum(axis=0, where=predictions.y_true, dtype="float64")
    with np.errstate(invalid="ignore"):
        return {
            "precision": true_positives / np.maximum(true_positives + false_positives, 1),
            "recall": true_positives / positives,
            "specificity": true_negatives / negatives,
            "f1": 2 * true_positives / (positives + true_positives + false_positives),
            "auc": (rank_sums - positives * (positives + 1) / 2) / (positives * negatives),  # Mann-Whitney U
        }


def compute_metrics(predictions: LabeledPredictions) -> dict[str, float]:
    """Return the accuracy, and the other metrics macro-averaged over the classes that have examples.

    In binary classification, sensitivity and specificity are those of the positive class.
    """
    per_class, has_examples = compute_class_metrics(predictions), predictions.y_true.any(axis=0)
    positive_classes = [1] if predictions.is_binary else has_examples
    recall, specificity = per_class["recall"], per_class["specificity"]
    balanced_accuracy = (recall + specificity) / 2 if predictions.multi_label else recall
    terms = {
        "accuracy": predictions.is_correct,
        "balanced_accuracy": balanced_accuracy[has_examples],
        "auc": per_class["auc"][has_examples],
        "macro_f1": per_class["f1"][has_examples],
        "sensitivity": recall[positive_classes],
        "specificity": specificity[positive_classes],
    }
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the mean of an empty array is NaN
        return {name: float(np.nanmean(values)) for name, values in terms.items()}


def compute_reliability_bins(predictions: LabeledPredictions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the count, mean probability and observed frequency of each non-empty bin, out of 15 of equal width.

    The binned values are the probabilities of the predicted classes, or of all classes in multi-label classification.
    """
    mask = predictions.y_pred | predictions.multi_label
    confidences, outcomes = predictions.probabilities[mask].astype(float), predictions.y_true[mask]
    bins = np.minimum(confidences * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)
    counts, *sums = (np.bincount(bins, weights)[np.unique(bins)] for weights in (None, confidences, outcomes))
    return counts, sums[0] / counts, sums[1] / counts


def compute_calibration_error(predictions: LabeledPredictions) -> float:
    """Return the expected calibration error (ECE) over the bins of `compute_reliability_bins`."""
    counts, confidences, frequencies = compute_reliability_bins(predictions)
    return float(np.average(np.abs(confidences - frequencies), weights=counts))


def compute_confidence_intervals(
    replicates: list[LabeledPredictions], groups: np.ndarray
) -> dict[str, tuple[float, float, float]]:
    """Return `(value, low, high)` for each metric, averaged over `replicates` that predict the same examples.

    A jackknife leaves out one group, or one block of groups, at a time. Its variance determines an effective sample
    size, and the interval is the Wilson score interval for that size.
    """

    def compute_mean_metrics(rows: np.ndarray) -> np.ndarray:
        return np.mean([list(compute_metrics(replicate.take(rows)).values()) for replicate in replicates], axis=0)

    group_names, groups = np.unique(groups, return_inverse=True)
    blocks_in_budget = _JACKKNIFE_BUDGET // (replicates[0].y_true.size * len(replicates))
    block_count = min(len(group_names), max(blocks_in_budget, _MIN_JACKKNIFE_BLOCKS), _MAX_JACKKNIFE_BLOCKS)
    blocks = np.random.default_rng(0).permutation(len(group_names))[groups] % block_count
    values = compute_mean_metrics(groups >= 0).tolist()
    if block_count < 2:
        return {name: (value, 0.0, 1.0) for name, value in zip(METRIC_TITLES, values, strict=True)}
    estimates = np.ma.masked_invalid([compute_mean_metrics(blocks != block) for block in range(block_count)])
    variances = (block_count - 1) * estimates.var(axis=0).filled(0)
    tail = SIGNIFICANCE_LEVEL / 2
    t_correction = (scipy.stats.t.isf(tail, block_count - 1) / scipy.stats.norm.isf(tail)) ** 2
    group_counts = _count_supporting_groups(replicates[0], groups)
    intervals = {}
    for name, value, variance in zip(METRIC_TITLES, values, variances, strict=True):
        sample_size = value * (1 - value) / (variance * t_correction) if variance > 1e-12 else group_counts[name]
        intervals[name] = (value, *_compute_wilson_interval(value, sample_size))
    return intervals


def _count_supporting_groups(predictions: LabeledPredictions, groups: np.ndarray) -> dict[str, float]:
    """Return each metric's support in groups: its sample size if the variance is 0, as at an accuracy of 1."""
    counts = np.array([len(np.unique(groups[rows])) for rows in predictions.y_true.T])
    macro_count = len(counts[counts > 0]) * scipy.stats.hmean(counts[counts > 0]) if counts.any() else 0
    binary_counts = {"specificity": counts[0], "sensitivity": counts[1]} if predictions.is_binary else {}
    total = groups.max() + 1
    return {name: min(binary_counts.get(name, macro_count), total) for name in METRIC_TITLES} | {"accuracy": total}


def _compute_wilson_interval(proportion: float, sample_size: float) -> tuple[float, float]:
    """Return the Wilson score interval. SciPy's implementation requires integer counts."""
    ratio = scipy.stats.norm.isf(SIGNIFICANCE_LEVEL / 2) ** 2 / max(sample_size, 1e-9)  # z² / n
    center, radius = proportion + ratio / 2, np.sqrt(ratio * proportion * (1 - proportion) + ratio**2 / 4)
    bounds = [(center - radius) / (1 + ratio), (center + radius) / (1 + ratio)]
    low, high = np.clip(bounds, [0, proportion], [proportion, 1])
    return float(low), float(high)
