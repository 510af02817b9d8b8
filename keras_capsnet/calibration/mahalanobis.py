"""The squared Mahalanobis distance of a vector from its class, under a low-rank covariance for each class."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from keras import ops

from keras_capsnet.ops.backend import Tensor

EPSILON = 1e-8
_FOLD_COUNT = 10
_MIN_RANK, _MAX_STORED_VALUES = 8, 2**20
_ROWS_PER_DIRECTION, _ROW_COUNT_RANGE = 8, (256, 640)
_RIDGE = 0.004  # a fraction of the mean variance, added in every direction
# A class's covariance is shrunk toward that of the others, which count as this many examples.
_PRIOR_EXAMPLES, _PRIOR_ROW_COUNT_RANGE = 2, (32, 160)
_MIN_FLOAT16_SIZE = 256  # from which on the rounding errors of 16-bit directions average out
_ROUNDING_MARGIN = 1e-4  # the fraction of a squared offset that keeps its difference from its projection positive


class Rows(NamedTuple):
    """Describes feature vectors, of which several may be views of one example. Each field has the shape (N,).

    Attributes:
        classes: Class indices.
        examples: An integer that is equal for the views of one example.
        weights: The weights of one example's views sum to 1. A row of weight 0 is scored, but not fitted.
    """

    classes: np.ndarray
    examples: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True, eq=False)
class MahalanobisDistance:
    """The fitted statistics. The field names are keys of stored files."""

    scale: np.ndarray  # (D,)
    means: np.ndarray  # (num_classes, D), scaled
    directions: np.ndarray  # (num_classes, rank, D): orthogonal rows U such that I - UᵀU whitens an offset

    @classmethod
    def fit(
        cls, vectors: np.ndarray, rows: Rows, num_classes: int, total_rank: int, is_isotropic: bool
    ) -> tuple[Self, np.ndarray]:
        """Return the statistics, and the log distance (N,) of each vector, cross-validated over the examples.

        That distance is NaN where a class has no other example.

        Args:
            vectors: (N, D).
            rows: Their classes, examples and weights.
            num_classes: The number of classes.
            total_rank: The number of principal directions of all classes together.
            is_isotropic: Whether all dimensions share one unit. Otherwise each is standardized.
        """
        classes, examples, weights = rows
        # A prefix of this order is a weighted sample without replacement.
        order = np.flatnonzero(weights)
        order = order[np.argsort(np.random.default_rng(0).exponential(size=len(order)) / weights[order])]
        offsets = vectors[order]
        for class_index in np.unique(classes[order]):
            is_member = classes[order] == class_index
            offsets[is_member] -= offsets[is_member].mean(axis=0)
        size, stds = vectors.shape[1], offsets.std(axis=0)
        units = np.ones_like(stds) if is_isotropic else stds + 0.1 * stds.mean() + 1e-6
        scale = (1 / (units * np.sqrt(np.sum((stds / units) ** 2) + EPSILON))).astype("float32")
        rank = min(max(total_rank // num_classes, _MIN_RANK), size, max(_MAX_STORED_VALUES // (size * num_classes), 1))
        max_row_count = np.clip(_ROWS_PER_DIRECTION * rank, *_ROW_COUNT_RANGE)
        vectors, distances = vectors * scale, np.full(len(vectors), np.nan, "float32")

        def fit_class(class_index: int, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            members = members[:max_row_count] if len(members) else order[:max_row_count]
            prior_count = np.clip(max_row_count - len(members), *_PRIOR_ROW_COUNT_RANGE)
            prior = offsets[np.flatnonzero(classes[order] != class_index)[:prior_count]] * scale
            shrinkage = _PRIOR_EXAMPLES / (_PRIOR_EXAMPLES + len(np.unique(examples[members])))
            mean = vectors[members].mean(axis=0)
            own = (vectors[members] - mean) * float((1 - shrinkage) / len(members)) ** 0.5
            return mean, _fit_whitening(np.r_[own, prior * (shrinkage / max(len(prior), 1)) ** 0.5], rank)

        fitted = []
        for class_index in range(num_classes):
            indices, members = np.flatnonzero(classes == class_index), order[classes[order] == class_index]
            folds = np.full(len(vectors), -1)
            folds[indices] = np.searchsorted(np.unique(examples[members]), examples[indices]) % _FOLD_COUNT
            for fold in np.unique(folds[indices]):
                if len(others := members[folds[members] != fold]):
                    mean, basis = fit_class(class_index, others)
                    residuals = vectors[folds == fold] - mean
                    residuals -= residuals @ basis.T @ basis
                    squared_offsets = np.sum((vectors[folds == fold] - mean) ** 2, axis=1)
                    distances[folds == fold] = np.log(
                        np.sum(residuals**2, axis=1) + _ROUNDING_MARGIN * squared_offsets + EPSILON
                    )
            # The stored statistics also omit a fold, or later inputs would have smaller distances than these.
            fitted.append(fit_class(class_index, members[folds[members] != _FOLD_COUNT - 1]))
        means, bases = zip(*fitted, strict=True)
        return cls(
            scale, np.array(means), np.array(bases, "float16" if size >= _MIN_FLOAT16_SIZE else "float32")
        ), distances

    def _compute_offsets(self, vectors: Tensor, classes: Tensor) -> Tensor:
        means = ops.convert_to_tensor(self.means)
        return vectors * ops.convert_to_tensor(self.scale) - (classes @ means if len(self.means) > 1 else means)

    def __call__(self, vectors: Tensor, classes: Tensor) -> Tensor:
        """Return the log distance (batch,) of `vectors` (batch, D) from the one-hot `classes`.

        It uses |o - UᵀUo|² = |o|² - Σ (2 - |u|²)(u·o)², which needs one product. One product with the directions of
        all classes is faster than gathering each example's own.
        """
        count, rank, size = self.directions.shape
        basis = self.directions.reshape(-1, size).astype("float32")
        basis *= np.sqrt((2 - np.sum(basis**2, axis=1, keepdims=True)) / (1 + _ROUNDING_MARGIN))
        offsets = self._compute_offsets(vectors, classes)
        projections = ops.reshape(offsets @ ops.convert_to_tensor(basis.T.copy()), (-1, count, rank))
        explained = ops.sum(ops.sum(ops.square(projections), axis=2) * classes, axis=1)
        return ops.log(ops.maximum(ops.sum(ops.square(offsets), axis=1) - explained, EPSILON))

    def whiten(self, vectors: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the offsets (batch, D) from the means of the one-hot `classes`, and those offsets whitened."""
        count, rank, size = self.directions.shape
        basis = ops.convert_to_tensor(self.directions.reshape(-1, size).astype("float32"))
        offsets = self._compute_offsets(vectors, classes)
        projections = offsets @ ops.transpose(basis)
        if count > 1:
            projections = ops.reshape(projections, (-1, count, rank)) * ops.expand_dims(classes, 2)
            projections = ops.reshape(projections, (-1, count * rank))
        return offsets, offsets - projections @ basis

    def to_arrays(self, prefix: str) -> dict[str, np.ndarray]:
        return {f"{prefix}_{name}": values for name, values in vars(self).items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], prefix: str) -> Self:
        return cls(*(arrays[f"{prefix}_{name}"] for name in ("scale", "means", "directions")))


def _fit_whitening(offsets: np.ndarray, rank: int) -> np.ndarray:
    """Return U (rank, D) such that I - UᵀU whitens the covariance `offsets.T @ offsets`, up to a factor."""
    use_gram = offsets.shape[0] < offsets.shape[1]  # the Gram matrix is then smaller than the covariance
    variances, axes = np.linalg.eigh((offsets @ offsets.T if use_gram else offsets.T @ offsets).astype(float))
    variances, axes = np.maximum(variances[::-1], EPSILON**2), axes[:, ::-1][:, :rank].T
    floor = (_RIDGE * variances.sum() + variances[rank:].sum()) / offsets.shape[1] + EPSILON
    variances = variances[:rank, None]
    if use_gram:  # the axis of a variance that is only a rounding error must not be normalized to length 1
        axes = axes @ offsets / np.sqrt(np.maximum(variances, 1e-6 * variances[0]))
    basis = axes * np.sqrt(1 - np.sqrt(floor / (variances + floor)))
    return np.pad(basis, [(0, rank - len(basis)), (0, 0)]).astype("float32")
