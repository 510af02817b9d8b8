"""The template context of the report's sections on metrics and errors."""

from typing import Any

import numpy as np

from keras_capsnet.explain.adapter import ModelAdapter
from keras_capsnet.plots.scores import select_most_confused
from keras_capsnet.report.previews import create_preview
from keras_capsnet.report.scored_inputs import ScoredInputs
from keras_capsnet.tasks.classification.evaluation.metrics import LabeledPredictions

_MAX_CONFUSED_PAIRS, _MAX_MISTAKES = 5, 6

type Context = dict[str, Any]


def format_class_names(adapter: ModelAdapter, class_mask: np.ndarray) -> str:
    """Join the names of the classes for which `class_mask` (num_classes,) is true."""
    return " and ".join(np.array(adapter.class_names)[class_mask]) or "no class"


def build_confusion_context(metrics: dict[str, Any]) -> Context | None:
    """Return the confusion matrix of the most confused classes and its largest errors, or None if multi-label."""
    counts, names = np.array(metrics["confusion_matrix"]), np.array(list(metrics["classes"]))
    if counts.ndim != 2:
        return None
    errors, classes = counts - np.diag(counts.diagonal()), select_most_confused(counts)
    intensities = np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)).round(2)
    top_pairs = np.unravel_index(np.argsort(-errors, axis=None, kind="stable")[:_MAX_CONFUSED_PAIRS], errors.shape)
    return {
        "names": names[classes].tolist(),
        "rows": [list(zip(counts[row, classes], intensities[row, classes], strict=True)) for row in classes],
        "top_errors": [
            (names[true_class], names[predicted_class], errors[true_class, predicted_class])
            for true_class, predicted_class in zip(*top_pairs, strict=True)
            if errors[true_class, predicted_class]
        ],
    }


def build_mistakes_context(
    adapter: ModelAdapter, inputs: ScoredInputs, predictions: LabeledPredictions, ranked_mistakes: np.ndarray
) -> list[Context]:
    """Return the first examples of `ranked_mistakes`, the result of `rank_misclassifications`."""
    indices = ranked_mistakes[:_MAX_MISTAKES]
    return [
        {
            "name": inputs.get_name(index),
            "preview": create_preview(adapter.schema, example),
            "label": format_class_names(adapter, predictions.y_true[index]),
            "prediction": format_class_names(adapter, predictions.y_pred[index]),
        }
        for index, example in zip(indices, inputs.read(indices) if len(indices) else (), strict=True)
    ]
