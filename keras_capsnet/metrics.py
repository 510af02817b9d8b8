"""Metrics on capsule lengths that accept class indices, one-hot labels and multi-hot labels."""

from typing import Any, Self

import keras
from keras import ops

from keras_capsnet import labels
from keras_capsnet.ops.backend import Tensor

_COUNTING_METRICS = (
    keras.metrics.Precision,
    keras.metrics.Recall,
    keras.metrics.TruePositives,
    keras.metrics.TrueNegatives,
    keras.metrics.FalsePositives,
    keras.metrics.FalseNegatives,
)
_BINARY_METRICS = (keras.metrics.BinaryAccuracy, keras.metrics.BinaryIoU)
_CURVE_METRICS = (
    keras.metrics.AUC,
    keras.metrics.PrecisionAtRecall,
    keras.metrics.RecallAtPrecision,
    keras.metrics.SensitivityAtSpecificity,
    keras.metrics.SpecificityAtSensitivity,
)


def _set_direction(metric: keras.Metric, source: str | keras.Metric) -> None:
    """Set the direction ("up" or "down") that `EarlyStopping` and `ModelCheckpoint` read from a private attribute."""
    metric._direction = source if isinstance(source, str) else getattr(source, "_direction", None)


@keras.saving.register_keras_serializable("keras_capsnet")
class Accuracy(keras.metrics.Mean):
    """The fraction of correctly classified examples, for labels in any encoding.

    Args:
        multi_label: If False (default), an example is correct if its longest capsule is that of its class. If True, it
            is correct if exactly the capsules of its classes are longer than 0.5 (subset accuracy).
        name: Name of the metric. Defaults to "accuracy".
        **kwargs: The arguments of `keras.metrics.Mean`: `dtype`.

    Call arguments:
        y_true: Class indices of shape `(batch,)` or `(batch, 1)`, or one-hot or multi-hot labels of shape
            `(batch, num_classes)`.
        y_pred: Capsule lengths of shape `(batch, num_classes)`.
        sample_weight: Optional weights of shape `(batch,)`.

    Output shape:
        A scalar from 0 to 1.

    Raises:
        UserError: If the shape of `y_true` does not match `num_classes`.

    Examples:
        >>> float(Accuracy()([0, 1], [[0.4, 0.1], [0.8, 0.3]]))
        0.5
    """

    def __init__(self, multi_label: bool = False, name: str = "accuracy", **kwargs: Any) -> None:
        super().__init__(name=name, **kwargs)
        self.multi_label = multi_label
        _set_direction(self, "up")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        y_pred = ops.convert_to_tensor(y_pred)
        select_classes = labels.select_above_threshold if self.multi_label else labels.select_top_class
        y_true = labels.to_multi_hot(y_true, y_pred.shape[-1])
        is_correct = ops.all(ops.equal(select_classes(y_pred), select_classes(y_true)), axis=-1)
        super().update_state(ops.cast(is_correct, self.dtype), sample_weight)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "multi_label": self.multi_label}


@keras.saving.register_keras_serializable("keras_capsnet")
class OnRows(keras.Metric):
    """Wraps a Keras metric that expects one-hot labels, so that it accepts class scores and any label encoding.

    For single-label data, a thresholded metric such as `Precision` receives the argmax class as the prediction, as in
    scikit-learn, unless it has a custom threshold. With two classes, a binary metric evaluates class 1 only.
    `CapsNet.compile` applies this wrapper to the built-in Keras metrics automatically.

    Args:
        metric: The metric to wrap. The wrapper has the same name.
        multi_label: Whether an example can have multiple classes. If True, the scores are passed to `metric`
            unchanged. Defaults to False.

    Call arguments:
        y_true: Class indices of shape `(batch,)` or `(batch, 1)`, or one-hot or multi-hot labels of shape
            `(batch, num_classes)`.
        y_pred: Capsule lengths of shape `(batch, num_classes)`.
        sample_weight: Optional weights of shape `(batch,)`.

    Output shape:
        That of `metric.result()`.

    Raises:
        UserError: If the shape of `y_true` does not match `num_classes`.

    Examples:
        >>> float(OnRows(keras.metrics.Recall())(ops.array([1, 1]), ops.array([[0.1, 0.4], [0.8, 0.3]])))
        0.5
    """

    def __init__(self, metric: keras.Metric, multi_label: bool = False) -> None:
        super().__init__(name=metric.name)
        self.metric, self.multi_label = metric, multi_label
        _set_direction(self, metric)

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        num_classes, metric = y_pred.shape[-1], self.metric
        y_true = labels.to_multi_hot(y_true, num_classes)
        if not self.multi_label:
            if _has_default_threshold(metric):
                y_true, y_pred = (
                    ops.cast(y, "float32")
                    for y in (labels.select_above_threshold(y_true), labels.select_top_class(y_pred))
                )
            if num_classes == 2 and _is_binary(metric):
                y_true, y_pred = y_true[:, 1:], y_pred[:, 1:]
            elif isinstance(metric, keras.metrics.IoU) and not isinstance(metric, keras.metrics.BinaryIoU):
                y_true = ops.argmax(y_true, axis=-1) if metric.sparse_y_true else y_true
                y_pred = ops.argmax(y_pred, axis=-1) if metric.sparse_y_pred else y_pred
        metric.update_state(y_true, y_pred, sample_weight)

    def result(self) -> Tensor:
        return self.metric.result()

    def reset_state(self) -> None:
        self.metric.reset_state()

    def get_config(self) -> dict[str, Any]:
        return {"metric": keras.metrics.serialize(self.metric), "multi_label": self.multi_label}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "metric": keras.metrics.deserialize(config["metric"])})


def _has_default_threshold(metric: keras.Metric) -> bool:
    """Return whether `metric` applies the default threshold of 0.5, which the longest capsule need not exceed."""
    if isinstance(metric, _COUNTING_METRICS):
        return metric.init_thresholds is None and getattr(metric, "top_k", None) is None
    return isinstance(metric, _BINARY_METRICS) and metric.threshold == 0.5


def _is_binary(metric: keras.Metric) -> bool:
    """Return whether `metric` pools all columns as cases of one binary problem."""
    selects_columns = any(getattr(metric, name, None) is not None for name in ("class_id", "top_k", "label_weights"))
    is_pooling = isinstance(metric, (*_COUNTING_METRICS, *_BINARY_METRICS, *_CURVE_METRICS))
    return is_pooling and not selects_columns and not getattr(metric, "multi_label", False)


def should_encode_labels(loss_or_metric: Any) -> bool:
    """Return whether `loss_or_metric` is built into Keras and would misinterpret class indices as one-hot labels."""
    name = getattr(loss_or_metric, "__name__", type(loss_or_metric).__name__).lower()
    is_builtin = getattr(loss_or_metric, "__module__", "").startswith("keras.")
    return is_builtin and "sparse" not in name and "wrapper" not in name


def adapt_metric_to_labels(metric: Any, multi_label: bool) -> Any:
    """Adapt one entry of `compile(metrics=...)` so that it accepts class indices, one-hot and multi-hot labels.

    Args:
        metric: A metric name, function or instance, or None.
        multi_label: Whether an example can have multiple classes.

    Returns:
        An `Accuracy` for "accuracy" and "acc", or an `OnRows` for a built-in metric that expects one-hot labels.
        Any other entry, including a user-defined metric, is returned unchanged.
    """
    # The Keras "accuracy" is bound to the first label encoding that it receives, and uses argmax on multi-hot labels.
    if metric in ("accuracy", "acc"):
        return Accuracy(multi_label, name=metric)
    if metric is None or metric in ("crossentropy", "ce"):
        return metric
    resolved = keras.metrics.get(metric.metric if isinstance(metric, OnRows) else metric)
    if not isinstance(metric, OnRows) and not should_encode_labels(resolved):
        return metric
    if not isinstance(resolved, keras.Metric):
        resolved = keras.metrics.MeanMetricWrapper(resolved, name=resolved.__name__)
    if isinstance(metric, str):
        resolved.name = metric
    return OnRows(resolved, multi_label)
