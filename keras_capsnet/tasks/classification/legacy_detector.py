"""Evaluation of the anomaly detectors that version 0.7 and earlier stored. `calibrate` no longer fits them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from keras import ops

from keras_capsnet.backbones.branch import compute_channel_means
from keras_capsnet.calibration.mahalanobis import EPSILON, MahalanobisDistance
from keras_capsnet.calibration.out_of_distribution import Features
from keras_capsnet.layers import FeatureMaps
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.tasks.classification.features import concatenate_vectors, get_child_capsules, list_branches

_TEXTURE_MARGIN = 2.5  # the standard deviations beyond which the distance of the texture counts


@dataclass(frozen=True, eq=False)
class LegacyDetector:
    """Sums three standardized measures: the distance of the parts, the uncertainty, and the distance of the texture."""

    arrays: dict[str, np.ndarray]

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        return cls(arrays)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return self.arrays

    @property
    def knots(self) -> np.ndarray:
        return self.arrays["knots"]

    @property
    def parts(self) -> MahalanobisDistance:
        return MahalanobisDistance.from_arrays(self.arrays, "parts")

    @property
    def texture(self) -> MahalanobisDistance:
        return MahalanobisDistance.from_arrays(self.arrays, "texture")

    def _compute_log_distance(self, name: str, features: Features, classes: Tensor) -> Tensor:
        vectors = getattr(self, name).whiten(features[name], classes)
        log_offset, log_residual = (ops.log(ops.sum(ops.square(each), axis=1) + EPSILON) for each in vectors)
        return log_residual - self.arrays[f"{name}_discount"].item() * log_offset

    def compute_anomaly_score(self, features: Features, classes: Tensor, confidence: Tensor) -> Tensor:
        """Return (batch,), for the one-hot `classes` and the log-odds `confidence` of the predictions."""
        parts, texture = (self._compute_log_distance(name, features, classes) for name in ("parts", "texture"))
        parts -= ops.sum(classes * ops.convert_to_tensor(self.arrays["usual_parts"]), axis=1)
        means, stds = map(ops.convert_to_tensor, self.arrays["moments"])
        measures = ops.stack([parts, -confidence, texture], axis=1)
        parts, uncertainty, texture = ops.unstack((measures - means) / stds, axis=1)
        return parts + uncertainty + ops.relu(texture - _TEXTURE_MARGIN)


def get_feature_tensors(model: Any) -> Features:
    """Return the symbolic `scores`, `parts` and `texture` that a `LegacyDetector` was fitted on, each (batch, n)."""
    scores, parts, textures = model.output["scores"], [], []
    for schema, primary, stem in list_branches(model):
        first = (stem or [primary])[0]
        if first is primary or schema.modality == "table":
            textures.append(compute_channel_means(first.input))
        else:
            means = compute_channel_means(first.output)
            textures.append(ops.sqrt(means + 1e-4) if isinstance(first, FeatureMaps) else means)
        if model.feature_extractor.is_equivariant:
            parts += [ops.sqrt(scores / ops.maximum(1 - scores, 1e-6)), compute_channel_means(primary.input)]
        else:
            parts.append(get_child_capsules(primary))
    return {"scores": scores, "parts": concatenate_vectors(parts), "texture": concatenate_vectors(textures)}
