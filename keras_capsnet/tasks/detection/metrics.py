"""Matching detections to objects, and average precision."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.ops.backend import Tensor, gather_rows
from keras_capsnet.tasks.detection.objects import CLASS_ID, LENGTH, SCORE, X, Y

MATCH_RADIUS = 0.25  # relative to the length of the true object
_SCORE_BINS = 500


def match_objects(labels: Any, detections: Any, array_module: Any) -> Any:
    """Return a mask (batch, detections, objects) of the true positives, as PASCAL VOC counts them.

    A detection is assigned to the nearest object of its class whose center is within a quarter of that object's length.
    Of those that are assigned to one object, the first is the match, so `detections` must be sorted by score.

    Args:
        labels: The true objects (batch, objects, 7).
        detections: Detections (batch, detections, 7).
        array_module: `numpy` for arrays, or `keras.ops` for tensors.
    """
    labels, detections = labels[:, None], detections[:, :, None]
    squared_distances = sum((detections[..., axis] - labels[..., axis]) ** 2 for axis in (X, Y))
    is_candidate = (detections[..., CLASS_ID] == labels[..., CLASS_ID]) & (labels[..., CLASS_ID] >= 0)
    is_candidate &= squared_distances <= (MATCH_RADIUS * labels[..., LENGTH]) ** 2
    squared_distances = array_module.where(is_candidate, squared_distances, np.inf)
    is_assigned = is_candidate & (squared_distances <= array_module.min(squared_distances, axis=2, keepdims=True))
    for axis in (2, 1):
        is_assigned &= array_module.cumsum(array_module.where(is_assigned, 1, 0), axis=axis) == 1
    return is_assigned


def compute_average_precision(true_counts: Any, counts: Any, object_counts: Any, array_module: Any) -> Any:
    """Return the average precision of each class: the mean precision at its objects, where a missed one counts as 0.

    Args:
        true_counts: The true positives (..., ranks), from the highest score to the lowest.
        counts: All detections, likewise.
        object_counts: The number of true objects (...).
        array_module: `numpy` for arrays, or `keras.ops` for tensors.
    """
    precision = array_module.cumsum(true_counts, axis=-1) / array_module.maximum(
        array_module.cumsum(counts, axis=-1), 1e-9
    )
    return array_module.sum(precision * true_counts, axis=-1) / array_module.maximum(object_counts, 1e-9)


@keras.saving.register_keras_serializable("keras_capsnet")
class AveragePrecision(keras.metrics.Metric):
    """The mean average precision over the classes that have objects, with the scores in 500 bins."""

    def __init__(self, num_classes: int, name: str = "average_precision", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self.num_classes, self._direction = num_classes, "up"
        self.counts = self.add_variable((2, num_classes, _SCORE_BINS), "zeros", name="counts")
        self.object_counts = self.add_variable((num_classes,), "zeros", name="object_counts")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        is_true = ops.any(match_objects(y_true, y_pred, ops), axis=2)
        identity = ops.eye(self.num_classes + 1)[:, 1:]  # padding selects the first row, of zeros
        classes, true_classes = (
            gather_rows(identity, ops.cast(ops.reshape(each[..., CLASS_ID], (-1,)), "int32") + 1)
            for each in (y_pred, y_true)
        )
        bins = ops.clip(
            ops.cast((1 - ops.reshape(y_pred[..., SCORE], (-1,))) * _SCORE_BINS, "int32"), 0, _SCORE_BINS - 1
        )
        weights = ops.stack([classes * ops.cast(ops.reshape(is_true, (-1, 1)), "float32"), classes], axis=1)
        self.counts.assign_add(ops.transpose(ops.segment_sum(weights, bins, _SCORE_BINS), (1, 2, 0)))
        self.object_counts.assign_add(ops.sum(true_classes, axis=0))

    def result(self) -> Tensor:
        object_counts = ops.convert_to_tensor(self.object_counts)
        precisions = compute_average_precision(self.counts[0], self.counts[1], object_counts, ops)
        return ops.sum(precisions) / ops.maximum(ops.sum(ops.cast(object_counts > 0, "float32")), 1.0)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "num_classes": self.num_classes}
