"""The votes of a grid of children for the class and the pose of the object that each belongs to.

A child has one hypothesis for each of the eight orientations. A hypothesis is a logit for each class, followed by:

- the `part` (x, y): where the child lies in the object's own frame, in units of `PART_UNIT` cells;
- the object's angle relative to the orientation, in radians, and the logarithm of its scale;
- the logarithms of the expected error of the part, and of the last two.

Positions are in cells of the children's grid, from its top left corner.
"""

import math
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_capsnet.ops import plane
from keras_capsnet.ops.backend import Tensor, count_leading, find_largest, gather_rows
from keras_capsnet.ops.plane import Complex
from keras_capsnet.ops.steerable import NUM_ORIENTATIONS

POSE_SIZE, PART_UNIT = 6, 3.0
ORIENTATION_STEP = 360 / NUM_ORIENTATIONS
_MIN_ERROR, _MAX_LOG = 0.01, 3.0
_MIN_SEED_VOTES = 1.0
_BINOMIAL_FILTER = np.outer([0.5, 1, 0.5], [0.5, 1, 0.5]).astype("float32")


class Hypotheses(NamedTuple):
    part: Complex
    angle: Tensor  # in degrees, relative to the orientation
    log_scale: Tensor
    part_error: Tensor  # in cells
    transform_error: Tensor  # relative

    @staticmethod
    def from_tensor(poses: Tensor) -> Hypotheses:
        """Decode the last `POSE_SIZE` values of some hypotheses."""
        x, y, angle, log_scale, *log_errors = ops.unstack(poses, POSE_SIZE, axis=-1)
        part_error, transform_error = (_MIN_ERROR + ops.exp(ops.minimum(each, _MAX_LOG)) for each in log_errors)
        part = Complex(x, y) * PART_UNIT
        return Hypotheses(part, angle * (180 / math.pi), log_scale, part_error * PART_UNIT, transform_error)

    def compute_transform(self, orientations: Tensor) -> Complex:
        scale = ops.exp(ops.clip(self.log_scale, -_MAX_LOG, _MAX_LOG))
        return Complex.from_polar(scale, ops.cast(orientations, "float32") * ORIENTATION_STEP + self.angle)


class Parents(NamedTuple):
    """Objects. Each field has the shape (batch, parents, 1), so that it broadcasts over children."""

    class_id: Tensor
    center: Complex
    transform: Complex  # from the frame of the class at its typical size


class Children(NamedTuple):
    """Votes for given parents. Each field has the shape (batch, parents, children)."""

    activation: Tensor  # the probability of belonging to an object of the parent's class and orientation
    position: Complex
    part: Complex
    transform: Complex
    part_error: Tensor
    transform_error: Tensor


class PoseVotes:
    """Gives routing the children near each parent, so that its cost does not depend on the size of the grid.

    Args:
        votes: Float32 hypotheses of shape (batch, height, width, 8, num_classes + POSE_SIZE).
    """

    def __init__(self, votes: Tensor) -> None:
        self.num_classes, self._votes = votes.shape[-1] - POSE_SIZE, votes
        logits = ops.reshape(votes[..., : self.num_classes], (-1, NUM_ORIENTATIONS * self.num_classes))
        maximum = ops.relu(ops.max(logits, axis=1, keepdims=True))  # the background's logit is 0
        weights = ops.exp(logits - maximum)
        probabilities = weights / (ops.sum(weights, axis=1, keepdims=True) + ops.exp(-maximum))
        self._probabilities = ops.reshape(probabilities, (-1, 1))  # by cell, orientation and class
        # Sums over an inner axis are several times slower than these products.
        self._class_probabilities, self._orientation_probabilities = (
            probabilities @ ops.convert_to_tensor(np.kron(*factors), "float32")
            for factors in (
                (np.ones((NUM_ORIENTATIONS, 1)), np.eye(self.num_classes)),
                (np.eye(NUM_ORIENTATIONS), np.ones((self.num_classes, 1))),
            )
        )

    def _read_hypotheses(self, rows: Tensor) -> Hypotheses:
        values = gather_rows(ops.reshape(self._votes, (-1, self._votes.shape[-1])), rows)
        return Hypotheses.from_tensor(values[..., self.num_classes :])

    def _read_likeliest(self, cells: Tensor) -> tuple[Complex, Complex, Tensor]:
        """Return the center and the transform of the likeliest hypothesis of `cells`, and its log scale."""
        height, width = ops.shape(self._votes)[1:3]
        orientations = find_largest(gather_rows(self._orientation_probabilities, cells))
        hypotheses = self._read_hypotheses(cells * NUM_ORIENTATIONS + orientations)
        transform = hypotheses.compute_transform(orientations)
        return _locate_cells(cells, height, width) - transform * hypotheses.part, transform, hypotheses.log_scale

    def _list_cells(self) -> Tensor:
        batch_size, height, width = ops.shape(self._votes)[:3]
        return ops.reshape(ops.arange(batch_size * height * width, dtype="int32"), (batch_size, height, width))

    def _find_peaks(self, maps: Tensor, min_value: float, max_count: int) -> tuple[Tensor, Tensor]:
        """Return the cells (batch, n, 1) and the values of the highest local maxima. A value of 0 is padding."""
        batch_size, height, width, _ = ops.shape(maps)
        is_peak = (maps >= ops.max_pool(maps, 3, 1, "same", "channels_last")) & (maps > min_value)
        peaks = ops.reshape(maps * ops.cast(is_peak, "float32"), (batch_size, height * width))
        values, indices = ops.top_k(ops.pad(peaks, [(0, 0), (0, max_count)]), max_count)
        count = count_leading(values > 0)
        indices = ops.minimum(ops.cast(indices[:, :count], "int32"), height * width - 1)
        return ops.expand_dims(indices + ops.arange(batch_size, dtype="int32")[:, None] * height * width, -1), values[
            :, :count
        ]

    def find_seeds(self, max_count: int) -> tuple[Parents, Tensor]:
        """Return a parent at each mode of the center votes (a Hough transform), and its (batch, parents) vote count."""
        cells, (batch_size, height, width) = self._list_cells(), ops.shape(self._votes)[:3]
        centers, _, log_scales = self._read_likeliest(cells)
        activations = ops.sum(self._class_probabilities, axis=1, keepdims=True)
        moments = [values * activations for values in (ops.reshape(log_scales, (-1, 1)), 1.0)]
        totals = ops.segment_sum(
            ops.concatenate([self._class_probabilities, self._orientation_probabilities, *moments], axis=1),
            ops.reshape(plane.compute_pixel_indices(self._votes, centers), (-1,)),
            batch_size * height * width,
        )
        density = ops.reshape(totals[:, -1], (batch_size, height, width, 1))
        density = ops.conv(density, _BINOMIAL_FILTER[..., None, None], padding="same", data_format="channels_last")
        peaks, counts = self._find_peaks(density, _MIN_SEED_VOTES, max_count)

        neighbors = _locate_cells(peaks, height, width) + Complex(*np.indices((3, 3), "float32").reshape(2, 9) - 1)
        totals = gather_rows(totals, plane.compute_pixel_indices(self._votes, neighbors))
        weights = totals[..., -1] + 1e-9
        totals, weight_sum = ops.sum(totals, axis=2, keepdims=True), ops.sum(weights, axis=2, keepdims=True)
        orientations = ops.cast(find_largest(totals[..., self.num_classes : -2]), "float32")
        scale = ops.exp(ops.clip(totals[..., -2] / weight_sum, -_MAX_LOG, _MAX_LOG))
        transform = Complex.from_polar(scale, orientations * ORIENTATION_STEP)
        return Parents(
            find_largest(totals[..., : self.num_classes]), neighbors.sum(weights / weight_sum), transform
        ), counts

    def find_heatmap_peaks(self, min_score: float, max_count: int) -> tuple[Parents, Tensor]:
        """Return the vote of each child that is more active than its neighbors, and its (batch, parents) activation."""
        heatmap = ops.reshape(ops.sum(self._class_probabilities, axis=1), (*ops.shape(self._votes)[:3], 1))
        peaks, scores = self._find_peaks(heatmap, min_score, max_count)
        class_ids = find_largest(gather_rows(self._class_probabilities, peaks))
        return Parents(class_ids, *self._read_likeliest(peaks)[:2]), scores

    def gather_children(self, parents: Parents, parts: Complex) -> Children:
        """Return the child at each position where `parents` expect one of their `parts` (batch, parents, children)."""
        points = parents.center + parents.transform * parts
        cells = plane.compute_pixel_indices(self._votes, points)
        orientations = ops.cast(ops.round(parents.transform.degrees / ORIENTATION_STEP) + NUM_ORIENTATIONS, "int32")
        orientations = orientations - orientations // NUM_ORIENTATIONS * NUM_ORIENTATIONS
        rows = cells * NUM_ORIENTATIONS + orientations
        hypotheses = self._read_hypotheses(rows)
        # A symmetric object divides a child's probability among up to eight orientations, each of which is right.
        activation = ops.minimum(
            gather_rows(ops.reshape(self._class_probabilities, (-1,)), cells * self.num_classes + parents.class_id),
            NUM_ORIENTATIONS * gather_rows(self._probabilities, rows * self.num_classes + parents.class_id)[..., 0],
        )
        return Children(
            activation * plane.find_inside(self._votes, points),
            points.map(lambda values: ops.floor(values) + 0.5),
            hypotheses.part,
            hypotheses.compute_transform(orientations),
            hypotheses.part_error,
            hypotheses.transform_error,
        )


def _locate_cells(cells: Tensor, height: Tensor, width: Tensor) -> Complex:
    rows = cells // width
    return Complex(cells - rows * width, rows - rows // height * height).map(
        lambda each: ops.cast(each, "float32") + 0.5
    )
