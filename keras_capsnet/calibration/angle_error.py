"""An error bound of an estimated angle, by quantile regression (Koenker and Bassett, 1978) on simulated errors."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from keras import ops

from keras_capsnet.calibration.out_of_distribution import compute_ramps
from keras_capsnet.ops.backend import Tensor

_QUANTILE = 0.96  # above the promised 0.9, because a view shares some error with its original
_MIN_ERROR, _MAX_ERROR = 0.1, 180.0
_HALF_CONFIDENCE_ERROR = 15.0
_ANOMALY_KNOTS = np.array([-1, 1, 2.5, 4, 6, 9, 15], "float32")
_LENGTH_KNOTS = np.array([0, 0.5, 0.7, 0.8, 0.9, 1], "float32")
_CLASS_PRIOR_WEIGHT = 0.1  # of the penalty that shrinks the intercept of a class toward that of all classes
_SMOOTHING = 0.05  # the width of the pinball loss's corner, in log degrees


@dataclass(frozen=True, eq=False)
class AngleErrorModel:
    """The bound is 180° × sigmoid(class intercept + f(anomaly score) + g(capsule length)).

    f increases and g decreases, and both are piecewise linear. The field names are keys of stored files.
    """

    angle_intercepts: np.ndarray  # (num_classes,)
    angle_slopes: np.ndarray  # the weights of `_compute_basis`

    @classmethod
    def fit(
        cls, errors: np.ndarray, anomaly_scores: np.ndarray, lengths: np.ndarray, classes: np.ndarray, num_classes: int
    ) -> Self:
        """Fit it on arrays (N,): absolute errors in degrees, and the score, length and class of each prediction."""
        import scipy.optimize  # slow to import, and not needed for prediction
        import scipy.special

        tensors = (ops.convert_to_tensor(values.astype("float32")) for values in (anomaly_scores, lengths))
        basis = np.hstack(list(map(ops.convert_to_numpy, _compute_basis(*tensors))))
        log_errors = np.log(np.maximum(errors, _MIN_ERROR) / _MAX_ERROR)

        def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
            intercept, class_offsets, slopes = weights[0], weights[1 : 1 + num_classes], weights[1 + num_classes :]
            logits = intercept + class_offsets[classes] + basis @ slopes
            excess = log_errors - scipy.special.log_expit(logits)
            loss = np.sum((_QUANTILE - 1) * excess + _SMOOTHING * np.logaddexp(0, excess / _SMOOTHING))
            gradients = (1 - _QUANTILE - scipy.special.expit(excess / _SMOOTHING)) * scipy.special.expit(-logits)
            class_gradients = np.bincount(classes, gradients, num_classes) + _CLASS_PRIOR_WEIGHT * class_offsets
            loss += _CLASS_PRIOR_WEIGHT * class_offsets @ class_offsets / 2
            return loss, np.r_[gradients.sum(), class_gradients, gradients @ basis]

        # The ramps fall, so those of the anomaly score need negative weights.
        bounds = [(-10, 10)] * (1 + num_classes)
        bounds += [(-10, 0)] * (len(_ANOMALY_KNOTS) - 1) + [(0, 10)] * (len(_LENGTH_KNOTS) - 1)
        weights = scipy.optimize.minimize(compute_loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds).x
        intercepts = np.where(
            np.bincount(classes, minlength=num_classes), weights[0] + weights[1 : 1 + num_classes], 30
        )
        return cls(intercepts.astype("float32"), weights[1 + num_classes :].astype("float32"))

    def compute_errors(self, anomaly_scores: Tensor, lengths: Tensor) -> Tensor:
        """Return the bound in degrees (batch, num_classes), from `anomaly_scores` (batch,) and capsule `lengths`."""
        slopes = map(ops.convert_to_tensor, np.split(self.angle_slopes[:, None], [len(_ANOMALY_KNOTS) - 1]))
        basis = _compute_basis(anomaly_scores, ops.reshape(lengths, (-1,)))
        anomaly_term, length_term = (ramps @ weights for ramps, weights in zip(basis, slopes, strict=True))
        logits = anomaly_term + ops.reshape(length_term, (-1, len(self.angle_intercepts)))
        return _MAX_ERROR * ops.sigmoid(logits + ops.convert_to_tensor(self.angle_intercepts))


def convert_to_confidence(errors: Tensor) -> Tensor:
    """Map error bounds in degrees to a confidence: 1 at 0°, 0.93 at 5°, 0.5 at 15° and 0.06 at 30°."""
    return ops.exp(ops.square(errors) * float(-np.log(2) / _HALF_CONFIDENCE_ERROR**2))


def _compute_basis(anomaly_scores: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    return compute_ramps(anomaly_scores, _ANOMALY_KNOTS), compute_ramps(lengths, _LENGTH_KNOTS)
