"""ROC, precision-recall and calibration curves of several models on the same examples.

With two classes a curve is that of the second class. With more it is micro-averaged over all (example, class) pairs.
"""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
import sklearn.calibration
import sklearn.metrics

from keras_capsnet.plots.drawing import BLUE, GREEN, ORANGE, SKY, Figure
from keras_capsnet.tasks.classification.evaluation.metrics import LabeledPredictions

# From binary labels and their predicted probabilities to the x and y coordinates of a curve.
type CurveFunction = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
_BIN_COUNT = 10


def plot_roc(predictions_by_model: Mapping[str, LabeledPredictions]) -> Figure:
    def compute_curve(labels: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return sklearn.metrics.roc_curve(labels, probabilities)[:2]

    return _plot_curves(predictions_by_model, compute_curve, "1 - specificity", "Sensitivity")


def plot_precision_recall(predictions_by_model: Mapping[str, LabeledPredictions]) -> Figure:
    def compute_curve(labels: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        precision, recall, _ = sklearn.metrics.precision_recall_curve(labels, probabilities, drop_intermediate=True)
        return recall, precision

    return _plot_curves(
        predictions_by_model, compute_curve, "Recall", "Precision", show_diagonal=False, drawstyle="steps-post"
    )


def plot_calibration(predictions_by_model: Mapping[str, LabeledPredictions]) -> Figure:
    """Plot a reliability diagram. A perfectly calibrated model follows the diagonal."""
    # With many classes nearly all probabilities are close to 0, and would fill most quantile bins.
    strategy = "quantile" if all(predictions.is_binary for predictions in predictions_by_model.values()) else "uniform"

    def compute_curve(labels: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        frequencies, mean_probabilities = sklearn.calibration.calibration_curve(
            labels, probabilities.clip(0, 1), n_bins=_BIN_COUNT, strategy=strategy
        )
        return mean_probabilities, frequencies

    return _plot_curves(predictions_by_model, compute_curve, "Predicted probability", "Observed frequency", marker="o")


def _plot_curves(
    predictions_by_model: Mapping[str, LabeledPredictions],
    compute_curve: CurveFunction,
    x_label: str,
    y_label: str,
    show_diagonal: bool = True,
    **style: str,
) -> Figure:
    figure = Figure(4.4, 4.2)
    axes = figure.subplots()
    line_styles = zip(itertools.cycle((BLUE, ORANGE, GREEN, SKY, "black")), itertools.cycle(("-", "--", "-.", ":")))
    for (name, predictions), (color, linestyle) in zip(predictions_by_model.items(), line_styles, strict=False):
        classes = slice(1 if predictions.is_binary else 0, None)
        labels, probabilities = predictions.y_true[:, classes].ravel(), predictions.probabilities[:, classes].ravel()
        points = compute_curve(labels, probabilities) if 0 < labels.mean() < 1 else ([], [])
        axes.plot(*points, color=color, linestyle=linestyle, label=name, **style)  # type: ignore[arg-type]
    if show_diagonal:
        axes.plot([0, 1], [0, 1], color="gray", linewidth=0.6, zorder=0)
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    axes.legend(frameon=False, loc="lower right" if show_diagonal else "lower left")
    return figure


PLOTS = {"roc": plot_roc, "precision_recall": plot_precision_recall, "calibration": plot_calibration}
