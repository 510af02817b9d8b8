"""The calibration of a classifier: class probabilities, an out-of-distribution score and the error of an angle."""

import warnings
from dataclasses import dataclass
from typing import Self

import keras
import numpy as np
from keras import ops

from keras_capsnet import labels
from keras_capsnet.calibration import out_of_distribution, probabilities
from keras_capsnet.calibration.angle_error import AngleErrorModel
from keras_capsnet.calibration.calibrator import Arrays
from keras_capsnet.calibration.conformal import count_required_examples
from keras_capsnet.calibration.mahalanobis import Rows
from keras_capsnet.calibration.out_of_distribution import FAMILIARITY_THRESHOLD, AnomalyDetector, Features
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.support.arguments import format_list
from keras_capsnet.support.errors import UserError
from keras_capsnet.tasks.classification.features import EQUIVARIANT_LEVELS, LEVELS
from keras_capsnet.tasks.classification.legacy_detector import LegacyDetector
from keras_capsnet.tasks.classification.target import ClassTarget
from keras_capsnet.tasks.classification.views import ViewType

MIN_EXAMPLES = 8
_MIN_ACCURACY = 0.8  # from which on the misclassified examples are left out of the detector
# The weight of each `ViewType`. Augmented views have artifacts such as cropping, which would loosen the threshold.
_COVARIANCE_WEIGHTS, _QUANTILE_WEIGHTS = (1, 1, 2, 0, 0), (1, 1, 0.1, 0, 0)
_OCCLUSION_FACTOR = 1.4  # a real occlusion has no seams, so it causes a larger error at the same anomaly score
_REJECTION_FACTOR = 5  # each class is promised a rejection rate below this multiple of the threshold


@dataclass(frozen=True, eq=False)
class ClassCalibration:
    weights: np.ndarray  # of `probabilities.compute_logits`
    detector: AnomalyDetector | LegacyDetector
    angle_model: AngleErrorModel | None = None
    known_threshold: float = FAMILIARITY_THRESHOLD

    @classmethod
    def fit(cls, table: Arrays, target: ClassTarget, known_threshold: float = FAMILIARITY_THRESHOLD) -> Self:
        """Fit it on the rows of a `ViewCollector`, and warn of classes that have too few examples."""
        is_original, is_present = table["view_types"] == ViewType.ORIGINAL, target.find_present(table["labels"])
        if (count := is_original.sum()) < MIN_EXAMPLES:
            raise UserError(f"Calibrating needs {MIN_EXAMPLES} different examples or more; received {count}.")
        classes = table["scores"].argmax(axis=1)
        is_fitted, is_correct = np.ones(len(classes), bool), is_present[np.arange(len(classes)), classes]
        if is_correct[is_original].mean() >= _MIN_ACCURACY and not target.multi_label:
            is_fitted &= is_correct
        rows = Rows(classes, table["examples"], _weight_rows(table, is_fitted, _COVARIANCE_WEIGHTS))
        quantile_weights = _weight_rows(table, is_fitted, _QUANTILE_WEIGHTS)
        levels = LEVELS if "pattern" in table else EQUIVARIANT_LEVELS
        detector, anomaly_scores = AnomalyDetector.fit(table, rows, quantile_weights, target.size, levels)
        counts = np.bincount(classes[is_original & is_fitted], minlength=target.size)
        _warn_of_small_classes(counts, target, known_threshold)
        weights = probabilities.fit_weights(table["scores"][is_original], is_present[is_original], target.multi_label)
        angle_model = _fit_angle_model(table, anomaly_scores) if "poses" in table else None
        return cls(weights, detector, angle_model, known_threshold)

    def compute_probabilities(self, scores: Tensor, target: ClassTarget) -> Tensor:
        return keras.activations.get(target.activation)(probabilities.compute_logits(scores, self.weights))

    def compute_anomaly_score(self, features: Features, target: ClassTarget) -> Tensor:
        """Return (batch,): about how many standard deviations an input lies beyond the calibration examples."""
        classes = ops.cast(labels.select_top_class(features["scores"]), "float32")
        if isinstance(self.detector, LegacyDetector):
            confidence = target.compute_confidence(probabilities.compute_log_odds(features["scores"]))
            return self.detector.compute_anomaly_score(features, classes, confidence)
        return self.detector.compute_anomaly_score(features, classes)

    def compute_familiarity(self, features: Features, target: ClassTarget) -> Tensor:
        return out_of_distribution.compute_familiarity(
            self.compute_anomaly_score(features, target), self.detector.knots
        )

    def compute_outputs(self, features: Features, target: ClassTarget) -> dict[str, Tensor]:
        """Return the calibrated inference outputs. `angle_error`, if there is one, is (batch, num_classes)."""
        scores, anomaly_scores = features["scores"], self.compute_anomaly_score(features, target)
        class_probabilities = self.compute_probabilities(scores, target)
        familiarity = out_of_distribution.compute_familiarity(anomaly_scores, self.detector.knots)
        return {
            "probabilities": class_probabilities,
            "probability": target.select_for_prediction(class_probabilities, scores),
            "familiarity": familiarity,
            "known": familiarity >= self.known_threshold,
            **({"angle_error": self.angle_model.compute_errors(anomaly_scores, scores)} if self.angle_model else {}),
        }

    def to_arrays(self) -> Arrays:
        arrays = self.detector.to_arrays() | (vars(self.angle_model) if self.angle_model else {})
        return arrays | {"weights": self.weights, "known_threshold": np.array([self.known_threshold])}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        detector = (AnomalyDetector if "class_moments" in arrays else LegacyDetector).from_arrays(arrays)
        angle_model = None
        if "angle_slopes" in arrays:
            angle_model = AngleErrorModel(arrays["angle_intercepts"], arrays["angle_slopes"])
        threshold = float(arrays.get("known_threshold", [FAMILIARITY_THRESHOLD])[0])
        return cls(arrays["weights"], detector, angle_model, threshold)


def _weight_rows(table: Arrays, is_fitted: np.ndarray, type_weights: tuple[float, ...]) -> np.ndarray:
    """Give each example a total weight of 1, divided among its view types in proportion to `type_weights`."""
    examples, view_types = np.unique(table["examples"], return_inverse=True)[1], table["view_types"]
    groups = examples * len(ViewType) + view_types
    weights = is_fitted * np.array(type_weights)[view_types] / np.bincount(groups, is_fitted)[groups].clip(1)
    return weights / np.bincount(examples, weights)[examples].clip(1e-9)


def _fit_angle_model(table: Arrays, anomaly_scores: np.ndarray) -> AngleErrorModel:
    """Take the angle of each original as the truth for its rotated and occluded views."""
    scores, examples, classes = table["scores"], table["examples"], table["scores"].argmax(axis=1)
    angles, is_original = table["poses"][np.arange(len(scores)), classes, 0], table["view_types"] == ViewType.ORIGINAL
    references = dict(zip(examples[is_original], angles[is_original], strict=True))
    rows = np.flatnonzero(table["view_types"] >= ViewType.ROTATED)
    errors = abs((angles[rows] - [references[example] for example in examples[rows]] + 180) % 360 - 180)
    errors = np.minimum(errors * np.where(table["view_types"][rows] == ViewType.OCCLUDED, _OCCLUSION_FACTOR, 1), 180)
    lengths = scores[rows].max(axis=1)
    return AngleErrorModel.fit(errors, np.nan_to_num(anomaly_scores[rows]), lengths, classes[rows], scores.shape[1])


def _warn_of_small_classes(counts: np.ndarray, target: ClassTarget, known_threshold: float) -> None:
    max_rate = min(_REJECTION_FACTOR * known_threshold, 0.5)
    required_count = count_required_examples(1 - max_rate)
    if small := [
        f"{target.names[index]!r} has {counts[index]}" for index in np.argsort(counts) if counts[index] < required_count
    ]:
        warnings.warn(
            f"With known_threshold={known_threshold:g}, calibration needs {required_count:,} recognized examples of a "
            f"class to keep its false rejections below {100 * max_rate:g}%; {format_list(small, 5)}. `known` is less "
            "reliable for such a class, and usually false for one with none. Calibrate on more examples.",
            stacklevel=5,
        )
