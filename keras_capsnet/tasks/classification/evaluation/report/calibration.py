"""The template context of the report's section on out-of-distribution inputs and on the probabilities."""

import numpy as np
import scipy.stats

from keras_capsnet.evaluation.significance import SIGNIFICANCE_LEVEL
from keras_capsnet.explain.adapter import ModelAdapter
from keras_capsnet.explain.anomalies import diagnose, format_familiarity, normalize_anomaly_map
from keras_capsnet.report.charts import Chart, Series
from keras_capsnet.report.previews import create_preview
from keras_capsnet.report.scored_inputs import ScoredInputs
from keras_capsnet.tasks.classification.evaluation.metrics import LabeledPredictions, compute_reliability_bins
from keras_capsnet.tasks.classification.evaluation.report.performance import Context, format_class_names

_MAX_ANOMALIES = 4
_MIN_AXIS_RANGE = 0.1


def build_calibration_context(adapter: ModelAdapter, inputs: ScoredInputs, predictions: LabeledPredictions) -> Context:
    """Return the reliability diagram, and the least familiar examples. The lowest top score breaks a tie."""
    indices = np.lexsort([inputs.outputs["scores"].max(axis=1), inputs.outputs["familiarity"]])[:_MAX_ANOMALIES]
    anomalies = [
        {
            "name": inputs.get_name(index),
            "label": format_class_names(adapter, predictions.y_true[index]),
            "familiarity": format_familiarity(inputs.outputs["familiarity"][index]),
            **_describe_anomaly(adapter, example, bool(inputs.outputs["known"][index])),
        }
        for index, example in zip(indices, inputs.read(indices), strict=True)
    ]
    return {
        "threshold": adapter.classifier and adapter.classifier.known_threshold,
        "anomalies": anomalies,
        **build_reliability_context(predictions),
    }


def _describe_anomaly(adapter: ModelAdapter, example: np.ndarray, is_known: bool) -> Context:
    """Return the preview of `example`. Unless it is known, add its diagnosis, with a map if the cause is local."""
    context = {"is_known": is_known, "preview": create_preview(adapter.schema, example), "attribution": None}
    if is_known or not (diagnosis := diagnose(adapter, example[None])[0]).cause:
        return {**context, "diagnosis": None}
    if diagnosis.anomaly_map.any():
        context["attribution"] = create_preview(adapter.schema, example, normalize_anomaly_map(diagnosis.anomaly_map))
    before, after = diagnosis.before, diagnosis.after
    return {
        **context,
        "diagnosis": diagnosis,
        "edited_familiarity": format_familiarity(after.familiarity),
        "edited_class": None if after.top_class == before.top_class else adapter.class_names[after.top_class],
    }


def build_reliability_context(predictions: LabeledPredictions) -> Context:
    """Return a point for each non-empty bin with its Clopper-Pearson interval, on axes that span them."""
    counts, probabilities, accuracies = compute_reliability_bins(predictions)
    correct_counts = np.round(counts * accuracies).astype(int)
    tests = map(scipy.stats.binomtest, correct_counts.tolist(), counts.tolist(), strict=True)
    intervals = np.array([test.proportion_ci(1 - SIGNIFICANCE_LEVEL) for test in tests])
    low = min(probabilities.min(), intervals.min(), 1 - _MIN_AXIS_RANGE)
    series = [
        Series("this model", probabilities, accuracies),
        Series("ideal", (low, 1), (low, 1)),
        Series("confidence interval", probabilities.repeat(2), intervals.ravel()),
    ]
    margin = 0.04 * (1 - low)
    limits = (low - margin, 1 + margin)
    return {
        "reliability_chart": Chart("Predicted probability", "Fraction correct", limits, limits, series, "estimates"),
        "reliability_bins": list(zip(probabilities, accuracies, counts, strict=True))[::-1],
    }
