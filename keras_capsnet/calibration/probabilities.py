"""A monotonic map from scores in (0, 1) to logits: beta calibration (Kull et al., 2017) with a linear term."""

import numpy as np
from keras import ops

from keras_capsnet.ops.backend import Tensor

_EPSILON = 1e-6


def _compute_basis(scores: Tensor) -> list[Tensor]:
    """Return three increasing functions of the scores."""
    scores = ops.clip(scores, _EPSILON, 1 - _EPSILON)
    return [ops.log(scores), -ops.log(1 - scores), scores]


def compute_log_odds(scores: Tensor) -> Tensor:
    return sum(_compute_basis(scores)[:2])


def compute_logits(scores: Tensor, weights: np.ndarray) -> Tensor:
    *slopes, bias = weights.tolist()
    return sum(slope * term for slope, term in zip(slopes, _compute_basis(scores), strict=True)) + bias


def fit_weights(scores: np.ndarray, is_present: np.ndarray, multi_label: bool) -> np.ndarray:
    """Return the maximum likelihood weights of `compute_logits` that preserve the order of the classes.

    The labels are smoothed, so that a few correct examples do not give a probability of 1.

    Args:
        scores: (N, num_classes).
        is_present: (N, num_classes), the labels.
        multi_label: Whether the logits go through a sigmoid, and not a softmax.
    """
    import scipy.optimize  # slow to import, and not needed for prediction

    basis = np.stack(
        [*map(ops.convert_to_numpy, _compute_basis(ops.convert_to_tensor(scores))), np.ones(scores.shape)], axis=-1
    )
    basis -= 0 if multi_label else basis.mean(axis=1, keepdims=True)  # a softmax ignores what all classes share
    smoothing = 1 / (len(scores) + 2)
    targets = np.where(is_present, 1 - smoothing, smoothing / (scores.shape[1] - 1))
    initial_weights = np.array([1.0, 1.0, 0.0, 0.0])

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = basis @ weights
        normalizers = np.logaddexp(logits, 0) if multi_label else np.logaddexp.reduce(logits, axis=1, keepdims=True)
        gradient = np.tensordot(np.exp(logits - normalizers) - targets, basis, 2)
        penalty_gradient = 0.01 * (weights - initial_weights)
        penalty = penalty_gradient @ (weights - initial_weights) / 2
        return normalizers.sum() - np.sum(targets * logits) + penalty, gradient + penalty_gradient

    bounds = [(0.01, None), (0, None), (0, None), (None, None)]
    result = scipy.optimize.minimize(compute_loss_and_gradient, initial_weights, jac=True, bounds=bounds)
    return result.x.astype("float32")
