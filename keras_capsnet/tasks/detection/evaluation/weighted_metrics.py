"""The metrics of a match table for many weightings of its frames at once, as a bootstrap needs them.

`weights` is always (samples, N): how often each sample contains each frame. An undefined metric is NaN.
"""

import numpy as np
import pandas as pd

from keras_capsnet.evaluation.significance import sum_by_index
from keras_capsnet.tasks.detection.evaluation.matching import FALSE_POSITIVE, MATCHED, MISSED
from keras_capsnet.tasks.detection.metrics import compute_average_precision

ERROR_NAMES = ("angle_error", "position_error", "length_error")


def compute_metrics(table: pd.DataFrame, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Return each metric (samples,). The average precision is the mean over the classes that have objects."""

    def count_rows(mask: pd.Series) -> np.ndarray:
        return weights @ np.bincount(table["frame"][mask], minlength=weights.shape[1])

    precisions = [_compute_class_precision(rows, weights) for _, rows in table.groupby("class_id")]
    is_defined = np.isfinite(by_class := np.reshape(precisions, (-1, len(weights))))
    outcomes, has_heading = table["outcome"], (table["angle_period"] == 360) & table["angle_error"].notna()
    return {
        "average_precision": _divide(np.nansum(by_class, axis=0), is_defined.sum(axis=0)),
        "precision": _divide(count_rows(outcomes == MATCHED), count_rows(outcomes != MISSED)),
        "recall": _divide(count_rows(outcomes == MATCHED), count_rows(outcomes != FALSE_POSITIVE)),
        **{name: _compute_median(table, name, weights) for name in ERROR_NAMES},
        "flipped_fraction": _divide(count_rows(has_heading & (table["angle_error"] > 90)), count_rows(has_heading)),
    }


def count_by_score(table: pd.DataFrame, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the arguments of `compute_average_precision`, with one rank for each distinct score."""
    outcomes, row_weights = table["outcome"].to_numpy(), weights.T[table["frame"]]
    object_counts, is_detection = row_weights[outcomes != FALSE_POSITIVE].sum(axis=0), outcomes != MISSED
    if not is_detection.any():
        return weights[:, :0], weights[:, :0], object_counts
    ranks = np.unique(-table["score"].to_numpy()[is_detection], return_inverse=True)[1]
    true_weights = row_weights * (outcomes == MATCHED)[:, None]
    true_counts, counts = (sum_by_index(ranks, each[is_detection]).T for each in (true_weights, row_weights))
    return true_counts, counts, object_counts


def _compute_class_precision(rows: pd.DataFrame, weights: np.ndarray) -> np.ndarray:
    true_counts, counts, object_counts = count_by_score(rows, weights)
    return np.where(object_counts > 0, compute_average_precision(true_counts, counts, object_counts, np), np.nan)


def _compute_median(table: pd.DataFrame, name: str, weights: np.ndarray) -> np.ndarray:
    rows = table[["frame", name]].dropna().sort_values(name)
    counts = np.cumsum(weights[:, rows["frame"]], axis=1)
    values, half = np.append(rows[name], np.nan), counts[:, -1:] / 2  # a sample without rows selects the NaN
    return (values[(counts < half).sum(axis=1)] + values[(counts <= half).sum(axis=1)]) / 2


def _divide(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    return numerators / np.where(denominators > 0, denominators, np.nan)
