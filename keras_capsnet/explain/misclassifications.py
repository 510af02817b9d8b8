"""The most severe misclassifications, with their reconstructions."""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_capsnet.explain.adapter import ModelAdapter, adapt_model
from keras_capsnet.support import arguments


class Mistakes(NamedTuple):
    """Misclassified examples, the most severe first.

    Attributes:
        indices: The indices into `x`, of shape (n,).
        true: The true class indices, of shape (n,).
        predicted: The predicted class indices, of shape (n,).
        as_true: The reconstructions from the true classes' capsules, of shape (n, *input_shape). If the model has no
            decoder for a single class, these are the inputs.
        as_predicted: The same, from the predicted classes' capsules.
    """

    indices: np.ndarray
    true: np.ndarray
    predicted: np.ndarray
    as_true: np.ndarray
    as_predicted: np.ndarray


def mistakes(model: keras.Model, x: Any, y: Any, count: int = 8) -> Mistakes:
    """Find the misclassified examples in which a wrong class outscores a true class by the largest margin.

    Args:
        model: A model that outputs class scores or class capsules.
        x: A batch of inputs, of shape (N, *input_shape).
        y: Class indices of shape (N,), or one-hot or multi-hot labels of shape (N, num_classes).
        count: The maximum number of examples to return. Defaults to 8.

    Returns:
        A `Mistakes`.

    Raises:
        ValueError: If `x` or `y` does not fit the model, or `count` is not a positive integer.
    """
    adapter = adapt_model(model, x)
    x = adapter.validate_inputs(x)
    y, scores = adapter.validate_labels(y, len(x)), adapter.compute_scores(x)
    indices = rank_misclassifications(adapter, scores, y)[: arguments.validate_integer("count", count)]
    is_present, scores = adapter.target.find_present(y)[indices], scores[indices]
    true_classes = np.where(is_present, scores, np.inf).argmin(axis=1)
    predicted_classes = np.where(is_present, -np.inf, scores).argmax(axis=1)
    if not (len(indices) and adapter.has_class_decoder):
        return Mistakes(indices, true_classes, predicted_classes, x[indices], x[indices])
    capsules = adapter.compute_capsules(x[indices])
    reconstructions = (adapter.decode(capsules, classes) for classes in (true_classes, predicted_classes))
    return Mistakes(indices, true_classes, predicted_classes, *reconstructions)


def rank_misclassifications(adapter: ModelAdapter, scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the indices of wrong predictions, by descending margin of an absent class over a present one."""
    is_present = adapter.target.find_present(y)
    low, high = min(scores.min(), 0), max(scores.max(), 1)  # logits can lie outside [0, 1]
    margins = np.where(is_present, scores, high).min(axis=1) - np.where(is_present, low, scores).max(axis=1)
    order = np.argsort(margins, kind="stable")
    return order[~adapter.target.find_correct(scores, y)[order]]
