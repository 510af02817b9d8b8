"""A paired test of whether two classifiers differ in balanced accuracy on the same examples."""

import numpy as np

from keras_capsnet.evaluation.significance import Difference, estimate_difference, sum_by_index
from keras_capsnet.tasks.classification.evaluation.metrics import LabeledPredictions


def compare_balanced_accuracy(
    first: LabeledPredictions,
    second: LabeledPredictions,
    groups: np.ndarray,
    run_indices: np.ndarray,
    is_cross_validation: bool,
) -> Difference:
    """Return the balanced accuracy of `first` minus that of `second`, with its interval and p-value.

    This is the adjusted Wald test for paired proportions (Bonett and Price, 2012), applied to each class's recall and
    summed, with a cluster-robust variance over the groups.

    Args:
        first: The predictions of one model.
        second: The predictions of another model for the same rows.
        groups: The group of each row, of shape `(num_rows,)`.
        run_indices: The fold or seed of each row, of shape `(num_rows,)`.
        is_cross_validation: Whether the runs are folds rather than seeds on one test split.
    """
    strata, differences = _get_paired_differences(first, second)  # both (num_rows, num_strata)
    groups, run_indices = (np.unique(keys, return_inverse=True)[1] for keys in (groups, run_indices))
    row_counts = strata.sum(axis=0)
    group_sizes, group_sums = (sum_by_index(groups, values) / row_counts for values in (strata, differences))
    means = group_sums.sum(axis=0)
    group_counts = 1 / np.square(group_sizes).sum(axis=0)  # Kish's effective sample sizes

    # The adjustment adds pseudo-examples that favor each model, so a small class without disagreements has a variance.
    pseudo_counts = np.minimum(2 / group_counts / np.sum(1 / group_counts), 1)
    totals = group_counts + 2 * pseudo_counts
    shrinkage = group_counts / totals
    centers = means * shrinkage
    bessel_factors = np.sqrt(group_counts / np.maximum(group_counts - 1, 1))
    residuals = (group_sums - group_sizes * centers) * shrinkage * bessel_factors
    variance = np.square(residuals.mean(axis=1)).sum()
    variance += np.sum(2 * pseudo_counts * (1 + centers**2) / totals**2) / len(means) ** 2
    run_residuals = sum_by_index(run_indices, (differences - strata * means) / row_counts).mean(axis=1)
    value, center = float(means.mean()), float(centers.mean())
    return estimate_difference(value, center, variance, len(group_sums), run_residuals, is_cross_validation, 1.0)


def _get_paired_differences(first: LabeledPredictions, second: LabeledPredictions) -> tuple[np.ndarray, np.ndarray]:
    """Return the row mask of each term of the balanced accuracy, and +1 or -1 where only one model is correct."""
    has_examples = first.y_true.any(axis=0)
    strata = first.y_true[:, has_examples]
    differences = ((first.y_true == first.y_pred).astype("int8") - (second.y_true == second.y_pred))[:, has_examples]
    if first.multi_label:
        strata, differences = np.hstack([strata, ~strata]), np.hstack([differences, differences])
    is_used = strata.any(axis=0)
    return strata[:, is_used], (strata * differences)[:, is_used]
