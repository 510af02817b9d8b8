"""Classification labels as class indices, one-hot or multi-hot vectors, and the two decision rules on scores."""

import numpy as np
from keras import ops

from keras_capsnet.ops.backend import Shape, Tensor
from keras_capsnet.support.errors import UserError

PRESENCE_THRESHOLD = 0.5  # midway between the margins of the margin loss
NO_CLASS = 2**-14  # fills the label of an example of no class; an all-zero label is more often a mistake


def select_top_class(scores: Tensor) -> Tensor:
    """Return a mask (batch, num_classes) of each example's highest score."""
    _, indices = ops.top_k(scores, 1)  # argmax would export to LiteRT and ONNX files that do not run
    return ops.equal(ops.cast(indices, "int32"), ops.arange(scores.shape[-1], dtype="int32"))


def select_above_threshold(scores: Tensor) -> Tensor:
    """Return a mask (batch, num_classes) of the scores above `PRESENCE_THRESHOLD`."""
    return ops.greater(scores, PRESENCE_THRESHOLD)


def are_class_indices(shape: Shape, num_classes: int) -> bool:
    """Return whether labels of this shape are class indices, and not one-hot or multi-hot vectors."""
    if len(shape) == 2 and shape[1] in (num_classes, None):
        return False
    if len(shape) == 1 or (len(shape) == 2 and shape[1] == 1):
        return True
    raise UserError(
        f"Labels of shape {tuple(shape)} do not fit {num_classes} classes. "
        f"Pass class indices of shape (N,), or one-hot labels of shape (N, {num_classes})."
    )


def to_multi_hot(labels: Tensor, num_classes: int, dtype: str = "float32") -> Tensor:
    """Return labels of any encoding as (batch, num_classes), with 1 where a class is present."""
    labels = ops.convert_to_tensor(labels)
    if not has_static_shape(labels):
        vectors = ops.cast(ops.reshape(labels, (-1, ops.size(labels[:1]))), dtype)
        from_indices = to_multi_hot(ops.reshape(labels, (-1,))[: ops.shape(vectors)[0]], num_classes, dtype)
        return ops.reshape(ops.where(ops.shape(vectors)[1] == 1, from_indices, vectors), (-1, num_classes))
    if are_class_indices(tuple(labels.shape), num_classes):
        labels = ops.equal(ops.cast(ops.reshape(labels, (-1, 1)), "float32"), ops.arange(num_classes, dtype="float32"))
    return ops.cast(labels, dtype)


def has_static_shape(labels: Tensor) -> bool:
    """Return whether the label shape is known. TensorFlow relaxes it once a model has seen several encodings."""
    return getattr(labels.shape, "rank", 0) is not None and None not in tuple(labels.shape)[1:]


def validate_labels(labels: np.ndarray, num_classes: int) -> None:
    """Validate `labels`.

    Raises:
        UserError: If a class index is outside `[0, num_classes)`, or a label vector outside `[0, 1]`.
    """
    if labels.dtype.kind not in "biuf":
        raise UserError(
            f"Labels must be numbers; received {labels.ravel()[:1].tolist()[0]!r}. "
            "Convert them to indices with `class_names, y = np.unique(y, return_inverse=True)`."
        )
    is_indices = are_class_indices(labels.shape, num_classes)
    invalid = labels[~(np.isin(labels, np.arange(num_classes)) if is_indices else (labels >= 0) & (labels <= 1))]
    if not invalid.size:
        return
    if not is_indices:
        raise UserError(f"Label vectors must hold values from 0 to 1; received {invalid[0]:g}. One-hot encode them.")
    remedy = "Correct it, or raise num_classes."
    if labels.min() >= 1 and labels.max() == num_classes:
        remedy = "They seem to count from 1: subtract 1."
    if np.isfinite(invalid[0]) and invalid[0] % 1:
        remedy = "For a continuous target, use CapsRegressor."
    raise UserError(f"Label {invalid[0]:g} is not a class index from 0 to {num_classes - 1}. {remedy}")
