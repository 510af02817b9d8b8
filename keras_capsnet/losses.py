"""The margin loss and the reconstruction loss."""

from typing import Any

import keras
from keras import ops

from keras_capsnet import labels
from keras_capsnet.ops.backend import Tensor, assert_all_valid
from keras_capsnet.support import arguments


@keras.saving.register_keras_serializable("keras_capsnet")
class MarginLoss(keras.losses.Loss):
    """The margin loss on capsule lengths, which makes present classes long and absent classes short.

    With `T[k] = 1` if class `k` is present and 0 otherwise, the loss of one example is the sum over `k` of:

        T[k] * max(0, upper - length[k])² + absent_weight * (1 - T[k]) * max(0, length[k] - lower)²

    An invalid label raises an error. XLA cannot raise at run time, so in a compiled step it makes the loss NaN.

    Args:
        upper: Target minimum length for a present class (m⁺), from 0 to 1. Defaults to 0.9.
        lower: Target maximum length for an absent class (m⁻), from 0 to `upper`. Defaults to 0.1.
        absent_weight: Non-negative weight of the absent classes (λ). Defaults to 0.5.
        name: Name of the loss. Defaults to "margin_loss".
        **kwargs: The arguments of `keras.losses.Loss`: `reduction` and `dtype`.

    Call arguments:
        y_true: Class indices of shape `(batch,)` or `(batch, 1)`, or one-hot or multi-hot labels of shape
            `(batch, num_classes)`.
        y_pred: Capsule lengths of shape `(batch, num_classes)`.
        sample_weight: Optional weights of shape `(batch,)`.

    Output shape:
        A scalar, by default the mean over the batch, or `(batch,)` with `reduction=None`.

    Raises:
        UserError: If an argument is out of range, or the shape of `y_true` does not match `num_classes`.

    Examples:
        >>> round(float(MarginLoss()([0], [[0.5, 0.3]])), 2)
        0.18

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), equation 4.
    """

    def __init__(
        self,
        upper: float = 0.9,
        lower: float = 0.1,
        absent_weight: float = 0.5,
        name: str = "margin_loss",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        self.upper = arguments.validate_number("upper", upper, max_value=1)
        self.lower = arguments.validate_number("lower", lower, max_value=upper)
        self.absent_weight = arguments.validate_number("absent_weight", absent_weight)

    def __call__(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        # Keras would interpret a nested list as a structure of multiple outputs.
        return super().__call__(ops.convert_to_tensor(y_true), ops.convert_to_tensor(y_pred), sample_weight)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        num_classes = y_pred.shape[-1]
        targets = labels.to_multi_hot(y_true, num_classes, y_pred.dtype)
        positive_losses = ops.square(ops.relu(self.upper - y_pred))
        negative_losses = ops.square(ops.relu(y_pred - self.lower))
        losses = ops.sum(targets * positive_losses + self.absent_weight * (1 - targets) * negative_losses, axis=-1)
        if labels.are_class_indices(tuple(y_true.shape), num_classes):
            is_valid = ops.any(targets > 0, axis=-1)
            message = f"Labels must be class indices from 0 to {num_classes - 1}"
        else:
            is_valid = (targets >= 0) & (targets <= 1)
            message = "One-hot and multi-hot labels must have values from 0 to 1"
        return assert_all_valid(losses, ops.reshape(is_valid, (-1,)), ops.reshape(y_true, (-1,)), message)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "upper": self.upper, "lower": self.lower, "absent_weight": self.absent_weight}


@keras.saving.register_keras_serializable("keras_capsnet")
class ReconstructionLoss(keras.losses.Loss):
    """The sum of squared errors of each example. The Keras loss "mse" averages them instead.

    The constructor takes the arguments of `keras.losses.Loss`: `name`, `reduction` and `dtype`.

    Call arguments:
        y_true: The targets, of shape `(batch, ...)`.
        y_pred: The reconstructions, of the same shape.
        sample_weight: Optional weights of shape `(batch,)`.

    Output shape:
        A scalar, or `(batch,)` with `reduction=None`.

    Examples:
        >>> float(ReconstructionLoss()(ops.zeros((1, 4)), ops.ones((1, 4))))
        4.0

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules" (2017), section 4.1.
    """

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return ops.sum(ops.square(y_true - y_pred), axis=tuple(range(1, len(y_pred.shape))))
