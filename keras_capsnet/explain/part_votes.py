"""The votes of a rotation-equivariant model's child capsules for the center of a class."""

from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.ndimage
from keras import ops

from keras_capsnet.calibration.angle_error import convert_to_confidence
from keras_capsnet.explain.adapter import ModelAdapter, adapt_model
from keras_capsnet.explain.background import estimate_background
from keras_capsnet.ops import length
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.preprocessing.array_validation import to_numpy
from keras_capsnet.schema import InputSchema

AGREEMENT_THRESHOLD = 0.4  # a vote with a higher agreement is plotted as an inlier
_MIN_ANGLE_CONFIDENCE = 0.5
_MIN_LENGTH_FOR_ANGLE = 0.3  # a shorter capsule has detected no object, so its angle is meaningless
_MAX_SALIENT_PARTS = 8
_MIN_RELATIVE_SALIENCE = 0.15


class Parts(NamedTuple):
    """The child capsules of N images. Points are (x, y), in pixels from the top left corner of the image.

    Attributes:
        positions: Each child's position, of shape (num_children, 2).
        predicted_centers: Each child's vote for the center of the class, of shape (N, num_children, 2).
        lengths: Each child's length, of shape (N, num_children).
        agreements: Shape (N, num_children), from 0 for a vote that routing rejects as an outlier, to 1.
    """

    positions: np.ndarray
    predicted_centers: np.ndarray
    lengths: np.ndarray
    agreements: np.ndarray


class Poses(NamedTuple):
    """The pose of one class in each of N images."""

    angles: np.ndarray  # (N,), in degrees counterclockwise
    angle_confidences: np.ndarray  # (N,)
    angle_errors: np.ndarray  # (N,), in degrees; NaN if the model serves no `angle_error` for the class
    centers: np.ndarray  # (N, 2), as (x, y) in pixels
    scores: np.ndarray  # (N,)
    parts: Parts

    def format_angle(self, index: int) -> str | None:
        """Return the angle in image `index` with its error, such as "30° ± 2.5°", or None if it is unreliable."""
        if self.angle_confidences[index] <= _MIN_ANGLE_CONFIDENCE or self.scores[index] <= _MIN_LENGTH_FOR_ANGLE:
            return None
        error = self.angle_errors[index]
        error_text = "" if np.isnan(error) else f" ± {error:.{int(error < 10)}f}°"
        return f"{round(float(self.angles[index]))}°{error_text}"


def parts(model: keras.Model, x: Any, labels: Any = None) -> Parts:
    """Compute each child capsule's vote for the center of a class (part-whole votes).

    Args:
        model: A `CapsNet` with `preset="pose"`, or a model whose class capsules come from `TurningCapsules`.
        x: A batch of images, of shape (N, height, width, channels).
        labels: The class for each image, as class indices or one-hot labels. Defaults to the predicted classes.

    Returns:
        A `Parts`.

    Raises:
        ValueError: If the model has no `TurningCapsules` layer, or `x` or `labels` does not fit it.
    """
    adapter = adapt_model(model, x)
    adapter.require_pose_layer()
    x = adapter.validate_inputs(x)
    return _compute_parts(adapter, x, adapter.resolve_classes(x, labels))[0]


def compute_poses(adapter: ModelAdapter, x: np.ndarray, classes: np.ndarray) -> Poses:
    """Return the pose of the class index `classes[i]` in each image `x[i]`."""
    selection = np.arange(len(x)), classes
    angles, confidences = adapter.compute_angles(x)[selection].T
    part_votes, couplings = _compute_parts(adapter, x, classes)
    weights = (np.abs(couplings) * part_votes.lengths**2)[..., None]  # as `TurningCapsules` weights the votes
    image_center = np.array(adapter.schema.grid[::-1]) / 2
    offsets = (weights * (part_votes.predicted_centers - image_center)).sum(axis=1) / (weights.sum(axis=1) + 1e-12)
    errors, scores = adapter.compute_angle_errors(x, classes), adapter.compute_scores(x)[selection]
    confidences = np.where(np.isnan(errors), confidences, to_numpy(convert_to_confidence(errors.astype("float32"))))
    return Poses(angles, confidences, errors, image_center + offsets, scores, part_votes)


def _compute_parts(adapter: ModelAdapter, x: np.ndarray, classes: np.ndarray) -> tuple[Parts, np.ndarray]:
    """Return the parts, and their couplings (N, num_children) to `classes`."""
    layer, children = adapter.require_pose_layer(), adapter.compute_children(x)

    def select_class(batch: Tensor, batch_classes: Tensor) -> list[Tensor]:
        one_hot = ops.one_hot(ops.cast(batch_classes, "int32"), adapter.num_classes)[:, None]
        centers, couplings = layer.compute_center_votes(batch), layer.couplings(batch)
        return [ops.sum(centers * one_hot[..., None], axis=2), ops.sum(couplings * one_hot, axis=2)]

    centers, couplings = adapter.map_batches(select_class, children, classes)
    # The layer counts grid steps from the middle of the grid, with y pointing up.
    height, width, type_count = children.shape[1:4]
    rows, columns = np.indices((height, width)).reshape(2, -1)
    positions = np.stack([columns - (width - 1) / 2, (height - 1) / 2 - rows], axis=1).repeat(type_count, axis=0)
    stride = (adapter.get_child_stride() * (1, -1)).astype("float32")
    image_center = np.array(adapter.schema.grid[::-1], "float32") / 2
    lengths = ops.convert_to_numpy(length(children)).reshape(len(x), -1)
    agreements = (couplings * adapter.num_classes).clip(0, 1)
    return Parts(positions * stride + image_center, centers * stride + image_center, lengths, agreements), couplings


def select_salient_parts(schema: InputSchema, part_votes: Parts, index: int, image: np.ndarray) -> np.ndarray:
    """Return the indices of the longest child at each position that has both long children and foreground pixels."""
    contrast = np.abs(image - estimate_background(schema, image).value).sum(axis=-1)
    foreground = scipy.ndimage.gaussian_filter(contrast, max(image.shape) / 32)
    coordinates = part_votes.positions.T[::-1] - 0.5
    saliences = part_votes.lengths[index] * scipy.ndimage.map_coordinates(foreground, coordinates, order=1)
    order = np.argsort(-saliences, kind="stable")
    first_occurrences = np.unique(part_votes.positions[order], axis=0, return_index=True)[1]
    candidates = order[np.sort(first_occurrences)][:_MAX_SALIENT_PARTS]
    return candidates[saliences[candidates] > _MIN_RELATIVE_SALIENCE * saliences.max()]
