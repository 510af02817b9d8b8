"""What each child should vote for, and the loss that teaches it."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_capsnet.ops import plane
from keras_capsnet.ops.backend import Tensor
from keras_capsnet.ops.plane import Complex
from keras_capsnet.ops.pose_votes import ORIENTATION_STEP, POSE_SIZE, Hypotheses
from keras_capsnet.ops.steerable import NUM_ORIENTATIONS
from keras_capsnet.tasks.detection.objects import ANGLE, ANGLE_PERIOD, CLASS_ID, LENGTH, X, Y
from keras_capsnet.tasks.detection.target import DetectionTarget, get_widths

BACKGROUND, IGNORED = -1, -2  # in a map of the index of the object that owns each child
EXPECTED_VOTE_SIZE = 8
_MIN_RADIUS = 0.75  # in cells, so that a thin object owns some children
_HEATMAP_RADIUS = 1.2
POSE_WEIGHT = 0.6


def assign_boxes(rows: np.ndarray, grid: tuple[int, ...], stride: float) -> np.ndarray:
    """Return the owner of each child of `grid`: the nearest of the labels `rows` whose inscribed ellipse contains it.

    A child in the rest of an object's box, or beside an object of unknown width, may be on the object and is ignored.
    """
    owners, distances = np.full(grid, BACKGROUND), np.full(grid, np.inf)
    for index, (row, width) in enumerate(zip(rows, get_widths(rows), strict=True)):
        radii = np.maximum(np.array([row[LENGTH], width]) / (2 * stride), _MIN_RADIUS)
        window, offsets = _select_window(row, 1.5 * radii.max(), grid, stride)
        offsets = offsets * np.exp(1j * np.radians(row[ANGLE]))
        distance = np.hypot(offsets.real / radii[0], offsets.imag / radii[1])
        is_nearer = distance < np.minimum(distances[window], math.sqrt(2))
        owners[window][is_nearer] = np.where(distance <= 1, index, IGNORED)[is_nearer]
        distances[window][is_nearer] = distance[is_nearer]
    return owners


def assign_centers(rows: np.ndarray, grid: tuple[int, ...], stride: float, target: DetectionTarget) -> np.ndarray:
    """Return the owners of a center heatmap: only the few children at the center of an object's box belong to it."""
    owners, boxes = np.full(grid, BACKGROUND), target.get_geometry()[1]
    for index, row in enumerate(rows.copy()):
        middle = boxes[int(row[CLASS_ID])] @ [0.5, 0.5j, 0.5, 0.5j] * row[LENGTH] * np.exp(-1j * np.radians(row[ANGLE]))
        row[[X, Y]] += middle.real, middle.imag
        window, offsets = _select_window(row, 2 * _HEATMAP_RADIUS, grid, stride)
        owners[window][(abs(offsets) < 1.5 * _HEATMAP_RADIUS) & (owners[window] == BACKGROUND)] = IGNORED
        owners[window][abs(offsets) < _HEATMAP_RADIUS] = index
    return owners


def _select_window(row: np.ndarray, radius: float, grid: tuple[int, ...], stride: float) -> tuple[Any, np.ndarray]:
    """Return the slices of the children within `radius` cells of an object, and their complex offsets from it."""
    y, x = row[Y] / stride, row[X] / stride
    window = tuple(
        slice(*np.clip([center - radius, center + radius + 1], 0, size).astype(int))
        for center, size in zip((y, x), grid, strict=True)
    )
    rows, columns = np.ogrid[window]
    return window, columns + 0.5 - x + 1j * (rows + 0.5 - y)


def build_expected_votes(
    rows: np.ndarray, owners: np.ndarray, downsampling: int, target: DetectionTarget
) -> np.ndarray:
    """Return the labels (height, width, 8) of `VoteLoss`, for `rows` in an image reduced by `downsampling`."""
    expected = np.zeros((*owners.shape, EXPECTED_VOTE_SIZE), "float32")
    expected[..., 0], expected[..., -1] = BACKGROUND, owners != IGNORED
    y, x = np.nonzero(owners >= 0)
    owner_rows, (lengths, _, periods), stride = rows[owners[y, x]], target.get_geometry(), target.stride / downsampling
    class_ids = owner_rows[:, CLASS_ID].astype(int)
    scales = owner_rows[:, LENGTH] * downsampling / lengths[class_ids]
    offsets = (x + 0.5 - owner_rows[:, X] / stride) / scales, (y + 0.5 - owner_rows[:, Y] / stride) / scales
    angle_periods = np.minimum(owner_rows[:, ANGLE_PERIOD], periods[class_ids])
    columns = (
        class_ids,
        *offsets,
        owner_rows[:, ANGLE],
        np.log(scales),
        angle_periods,
        angle_periods < periods[class_ids],
    )
    expected[y, x, :-1] = np.stack(columns, axis=1)
    return expected


@keras.saving.register_keras_serializable("keras_capsnet")
class VoteLoss(keras.losses.Loss):
    """The negative log-likelihood of each child's class, orientation and pose, averaged over the children of a frame.

    The class and the orientation have a cross-entropy, and the pose a Laplace distribution of the predicted error. An
    object trains the orientations next to its angle. Those of an axis are on both sides, and an unknown angle has all.
    """

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        fields = (each[..., None] for each in ops.unstack(y_true, EXPECTED_VOTE_SIZE, axis=-1))
        class_id, x, y, angle, log_scale, period, is_ambiguous, is_used = fields
        num_classes = y_pred.shape[-1] - POSE_SIZE
        logits, poses = ops.split(y_pred, [num_classes], axis=-1)
        logits, hypotheses = ops.reshape(logits, (*ops.shape(logits)[:4], num_classes)), Hypotheses.from_tensor(poses)
        is_class = ops.cast(class_id == ops.arange(num_classes, dtype="float32"), "float32")
        true_logits = ops.matmul(logits, is_class[..., None])[..., 0]

        orientations = ops.arange(NUM_ORIENTATIONS, dtype="float32") * ORIENTATION_STEP
        relative_angle = plane.wrap_degrees(angle - orientations, period)
        weights = ops.relu(1 - ops.abs(relative_angle) / ORIENTATION_STEP)
        # Where other objects of the class have a heading, the model's own belief stands for what this label lacks.
        weights = weights * ops.stop_gradient(ops.softmax(is_ambiguous * true_logits, axis=-1) + 1e-20)
        weights = weights / ops.sum(weights, axis=-1, keepdims=True) * ops.cast(class_id >= 0, "float32")
        relative_angle = relative_angle + is_ambiguous * ops.cast(period == 0, "float32") * ops.stop_gradient(
            hypotheses.angle
        )

        part = Complex(x, y) * Complex.from_polar(1.0, -(orientations + relative_angle))
        transform_residual = Complex(
            (hypotheses.angle - relative_angle) * (math.pi / 180), hypotheses.log_scale - log_scale
        )
        pose_loss = _compute_laplace_loss(hypotheses.part - part, hypotheses.part_error)
        pose_loss += _compute_laplace_loss(transform_residual, hypotheses.transform_error)

        flat_logits = ops.reshape(logits, (*ops.shape(logits)[:3], NUM_ORIENTATIONS * num_classes))
        log_partition = ops.softplus(ops.logsumexp(flat_logits, axis=-1))  # the background's logit is 0
        losses = log_partition + ops.sum(weights * (POSE_WEIGHT * pose_loss - true_logits), axis=-1)
        return ops.mean(losses * is_used[..., 0], axis=(1, 2))


def _compute_laplace_loss(residual: Complex, expected_error: Tensor) -> Tensor:
    return ops.sqrt(residual.squared_norm + 1e-6) / expected_error + ops.log(expected_error)
