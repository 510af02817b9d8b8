"""The template context of the report's sections on metrics, residuals and prediction intervals."""

from typing import Any

import numpy as np
import scipy.stats

from keras_capsnet.calibration.conformal import ConformalBounds
from keras_capsnet.evaluation.significance import SIGNIFICANCE_LEVEL
from keras_capsnet.report.charts import Chart, Series, create_histogram
from keras_capsnet.schema import Target
from keras_capsnet.tasks.regression.evaluation.results import RegressionResults
from keras_capsnet.tasks.regression.regressor import SERVED_COVERAGE

type Context = dict[str, Any]


def list_targets(target: Target, metrics: dict[str, Any]) -> list[Context]:
    """Return the index, display name and metrics of each output, in the model's order."""
    return [
        {"index": index, "name": f"target {name}" if target.has_default_names else name, **metrics["targets"][name]}
        for index, name in enumerate(target.names)
    ]


def build_residuals_context(results: RegressionResults, target: Context) -> Context:
    """Return the charts and residual statistics of one of `list_targets`. A residual is true minus predicted."""
    index = target["index"]
    y_true, y_pred = results.y_true[:, index], results.outputs["value"][:, index].astype(float)
    residuals = y_true - y_pred
    diagonal = np.array([np.minimum(y_true, y_pred).min(), np.maximum(y_true, y_pred).max()])
    prediction_series = [Series("examples", y_true, y_pred), Series("ideal", diagonal, diagonal)]
    ends = Chart.from_series("", "", [Series("", y_pred, residuals)]).x_limits  # distinct for a constant prediction too
    residual_series = [Series("examples", y_pred, residuals), Series("ideal", ends, (0, 0))]
    if "upper" in results.outputs:
        radius = np.mean(results.outputs["upper"][:, index] - y_pred)
        bounds = np.repeat([-radius, radius], 2)
        residual_series.append(Series(f"{SERVED_COVERAGE:.0%} interval", np.tile(ends, 2), bounds))
    return {
        "name": target["name"],
        "mean": residuals.mean(),
        "min": residuals.min(),
        "max": residuals.max(),
        "prediction_chart": Chart.from_series("True value", "Predicted value", prediction_series, "scatter"),
        "residual_chart": Chart.from_series("Predicted value", "Residual", residual_series, "scatter"),
        "histogram": create_histogram(residuals, "Residual", "Examples"),
    }


def build_intervals_context(
    calibration: ConformalBounds | None, metrics: dict[str, Any], targets: list[Context]
) -> Context | None:
    """Test the coverage of each target against the nominal one, or return None if there are no intervals.

    The test is binomial, with a Bonferroni correction for the number of targets. Each group counts as one trial, which
    is conservative.
    """
    if calibration is None or metrics["interval_coverage"] is None:
        return None
    group_count, calibration_count = metrics["groups"], len(calibration.errors)
    counts = scipy.stats.binom.interval(1 - SIGNIFICANCE_LEVEL / len(targets), group_count, SERVED_COVERAGE)
    low, high = np.divide(counts, group_count)
    targets = sorted(targets, key=lambda target: target["interval_coverage"])
    # The coverage of the k-th smallest of n calibration errors has the distribution Beta(k, n + 1 - k).
    rank = (calibration_count + 1) * SERVED_COVERAGE
    return {
        "targets": targets,
        "expected_range": (low, high),
        "undercovered": [target["name"] for target in targets if target["interval_coverage"] < low],
        "overcovered": [target["name"] for target in targets if target["interval_coverage"] > high],
        "calibration_count": calibration_count,
        "calibration_range": scipy.stats.beta.interval(1 - SIGNIFICANCE_LEVEL, rank, calibration_count + 1 - rank),
    }
