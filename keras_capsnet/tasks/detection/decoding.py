"""The layer that turns votes into a padded list of objects, inside the graph."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_capsnet.ops import plane
from keras_capsnet.ops.backend import Shape, Tensor, count_leading, gather_rows
from keras_capsnet.ops.plane import Complex
from keras_capsnet.ops.pose_votes import Parents, PoseVotes
from keras_capsnet.routing.objects import route_to_objects
from keras_capsnet.tasks.detection import refinement, templates
from keras_capsnet.tasks.detection.layers import TargetLayer
from keras_capsnet.tasks.detection.objects import CLASS_ID, COLUMN_COUNT
from keras_capsnet.tasks.detection.target import PART_GRID, DetectionTarget

_CANDIDATES_PER_OBJECT = 2
_DUPLICATE_DISTANCE = 0.3  # between the centers of two boxes, relative to the sides of the better one
_FULL_COUPLING = 0.6  # a part with this coupling is present
_MIN_EDGE_AGREEMENT = 0.15  # so that a part that differs from its photograph is still reported
_PART_COUNT = PART_GRID**2


class _Candidates(NamedTuple):
    """`Parents` in the pixels of a frame, with a score (batch, parents, 1) and the presence of each part."""

    class_id: Tensor
    center: Complex
    transform: Complex
    score: Tensor
    presence: Tensor


@keras.saving.register_keras_serializable("keras_capsnet")
class ObjectDecoder(TargetLayer):
    """Forms objects from votes, removes duplicates, and refines those that have a template.

    Args:
        num_classes: The number of classes.
        routing_iterations: The number of iterations, or 0 to read the peaks of a center heatmap.
        max_objects: The number of rows of the output.
        score_threshold: The minimum score of an object.
        refine: Whether to fit templates.
        **kwargs: The arguments of `keras.layers.Layer`.

    Returns:
        A dict of `objects` (batch, max_objects, 7), `missing_parts` (batch, max_objects, 16, 16), and `truncated`
        (batch,), which is true if a frame has more objects than that.
    """

    def __init__(
        self,
        num_classes: int,
        routing_iterations: int,
        max_objects: int,
        score_threshold: float,
        refine: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.num_classes, self.routing_iterations, self.max_objects = num_classes, routing_iterations, max_objects
        self.score_threshold, self.refine = score_threshold, refine

    def build(self, votes_shape: Shape, frames_shape: Shape) -> None:
        options = {"trainable": False, "aggregation": "only_first_replica"}
        self.part_masks = self.add_weight(
            name="part_masks", shape=(self.num_classes, _PART_COUNT), initializer="ones", **options
        )
        shape = self.num_classes, *templates.get_points_shape(frames_shape[-1])
        self.template_points = self.add_weight(name="template_points", shape=shape, initializer="zeros", **options)

    def store_shapes(self, target: DetectionTarget) -> None:
        """Set the weights from the geometry and the photographs of `target`."""
        self.part_masks.assign(templates.compute_part_masks(target))
        if target.templates is not None:
            self.template_points.assign(templates.sample_template_points(target))

    def call(self, votes: Tensor, frames: Tensor) -> dict[str, Tensor]:
        max_count = _CANDIDATES_PER_OBJECT * self.max_objects
        candidates, is_full = self._form_parents(PoseVotes(ops.stop_gradient(votes)), max_count)
        if self.refine and self.target.has_templates:
            candidates = self._refine(
                ops.stop_gradient(frames), _select_best(candidates, self.score_threshold / 2, max_count, max_count)
            )
        candidates = candidates._replace(score=candidates.score * (1 - self._find_duplicates(candidates)))
        is_truncated = is_full | (
            ops.sum(ops.cast(candidates.score >= self.score_threshold, "int32"), axis=(1, 2)) > self.max_objects
        )
        return {
            **self._build_outputs(_select_best(candidates, self.score_threshold, max_count, self.max_objects)),
            "truncated": is_truncated,
        }

    def _look_up(self, values: Any, parents: Parents | _Candidates) -> Tensor:
        """Return (batch, parents, ...): each parent's row of `values` (num_classes, ...)."""
        return gather_rows(ops.convert_to_tensor(values), parents.class_id[..., 0])

    def _average_parts(self, values: Tensor, parents: Parents | _Candidates) -> Tensor:
        masks = self._look_up(self.part_masks, parents)
        return ops.sum(values * masks, axis=-1, keepdims=True) / ops.sum(masks, axis=-1, keepdims=True)

    def _form_parents(self, votes: PoseVotes, max_count: int) -> tuple[_Candidates, Tensor]:
        """Return up to `max_count` candidates, and whether a frame has that many."""
        if self.routing_iterations:
            parents, strengths = votes.find_seeds(max_count)
            # A class without an angle agrees with any orientation. Its map of parts is then upright.
            has_angle = self._look_up(np.sign(self.target.get_geometry()[2])[:, None], parents)
            upright = Complex(ops.sqrt(parents.transform.squared_norm), 0.0)
            parents = parents._replace(transform=parents.transform * has_angle + upright * (1 - has_angle))
            parts = Complex(
                *(self._look_up(each, parents) for each in self.target.compute_parts() / self.target.stride)
            )
            parents, couplings = route_to_objects(votes, parents, parts, self.routing_iterations)
            scores = self._average_parts(couplings, parents) * ops.cast(ops.expand_dims(strengths, -1) > 0, "float32")
        else:
            parents, strengths = votes.find_heatmap_peaks(self.score_threshold / 2, max_count)
            scores = ops.expand_dims(strengths, -1)
            couplings = scores * np.full(_PART_COUNT, _FULL_COUPLING, "float32")
        presence = ops.minimum(couplings / _FULL_COUPLING, 1.0)
        candidates = _Candidates(
            parents.class_id, parents.center * self.target.stride, parents.transform, scores, presence
        )
        return candidates, ops.sum(ops.cast(strengths > 0, "int32"), axis=1) >= max_count

    def _refine(self, frames: Tensor, candidates: _Candidates) -> _Candidates:
        points, factors = self._look_up(self.template_points, candidates), templates.get_pyramid_factors(self.target)
        fit = refinement.fit_templates(
            frames, points, factors, candidates.center, candidates.transform, candidates.presence
        )
        has_template = ops.cast(ops.max(ops.abs(points[:, :, 0, 0]), axis=2, keepdims=True) > 0, "float32")
        verified = ops.sqrt(candidates.score * ops.maximum(fit.edge_agreement, _MIN_EDGE_AGREEMENT))
        score = candidates.score + has_template * (verified - candidates.score)
        return _Candidates(candidates.class_id, fit.center, fit.transform, score, fit.presence)

    def _find_duplicates(self, candidates: _Candidates) -> Tensor:
        """Return 1.0 for each of `candidates` that coincides with a better one: in position, and roughly in size."""
        lengths, boxes, _ = self.target.get_geometry()
        corners = self._look_up(boxes * lengths[:, None], candidates)
        first, last = Complex(corners[..., :1], corners[..., 1:2]), Complex(corners[..., 2:3], corners[..., 3:])
        transform, sides = candidates.transform, last - first
        centers = candidates.center + transform * (first + last) / 2
        offsets = (centers.map(_transpose) - centers) * transform.conjugate() / (transform.squared_norm + 1e-9)
        radii = sides.map(lambda side: ops.maximum(_DUPLICATE_DISTANCE * side, 0.75 * self.target.stride))
        is_near = (offsets.x / radii.x) ** 2 + (offsets.y / radii.y) ** 2 < 1
        areas = sides.squared_norm * transform.squared_norm
        is_similar = (areas < 4 * _transpose(areas)) & (_transpose(areas) < 4 * areas)
        # Duplicates converge to equal scores, so the index breaks ties.
        ranks = candidates.score - 1e-6 * ops.arange(ops.shape(corners)[1], dtype="float32")[:, None]
        return ops.max(
            ops.cast(_transpose(is_near) & is_similar & (ranks < _transpose(ranks)), "float32"), axis=2, keepdims=True
        )

    def _build_outputs(self, candidates: _Candidates) -> dict[str, Tensor]:
        class_id, center, transform, score, presence = candidates
        lengths, _, periods = (self._look_up(values[:, None], candidates) for values in self.target.get_geometry())
        is_reversed = ops.cast((periods == 180) & (transform.x < 0), "float32")  # by wrapping the angle of an axis
        presence = presence + is_reversed * (ops.flip(presence, 2) - presence)
        is_object = ops.cast(score > 0, "float32")
        pose = (
            center.x,
            center.y,
            plane.wrap_degrees(transform.degrees, periods),
            lengths * ops.sqrt(transform.squared_norm),
        )
        columns = [ops.cast(class_id, "float32") + 1, *pose, score, self._average_parts(presence, candidates)]
        objects = _pad_rows(ops.concatenate(columns, axis=-1) * is_object, self.max_objects)
        missing = _pad_rows((1 - presence) * self._look_up(self.part_masks, candidates) * is_object, self.max_objects)
        return {
            "objects": objects - np.eye(COLUMN_COUNT, dtype="float32")[CLASS_ID],
            "missing_parts": ops.reshape(missing, (-1, self.max_objects, PART_GRID, PART_GRID)),
        }

    def compute_output_spec(self, votes: keras.KerasTensor, frames: keras.KerasTensor) -> dict[str, keras.KerasTensor]:
        shape = votes.shape[0], self.max_objects
        return {
            "objects": keras.KerasTensor((*shape, COLUMN_COUNT)),
            "missing_parts": keras.KerasTensor((*shape, PART_GRID, PART_GRID)),
            "truncated": keras.KerasTensor(shape[:1], "bool"),
        }

    def get_config(self) -> dict[str, Any]:
        names = ("num_classes", "routing_iterations", "max_objects", "score_threshold", "refine")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def _select_best(candidates: _Candidates, min_score: float, max_input_count: int, max_count: int) -> _Candidates:
    """Sort by score, and drop the columns that no frame uses. A candidate below `min_score` gets the score 0."""
    batch_size, count = ops.shape(candidates.score)[:2]
    scores = candidates.score[..., 0] * ops.cast(candidates.score[..., 0] >= min_score, "float32")
    scores, order = ops.top_k(_pad_rows(scores, max_input_count), max_count)
    used_count = count_leading(scores > 0)
    order = ops.minimum(ops.cast(order[:, :used_count], "int32"), count - 1)  # a tie at 0 may select the padding
    rows = order + ops.arange(batch_size, dtype="int32")[:, None] * count

    def select(values: Tensor) -> Tensor:
        return (
            values.map(select)
            if isinstance(values, Complex)
            else gather_rows(ops.reshape(values, (-1, values.shape[-1])), rows)
        )

    return _Candidates(*map(select, candidates))._replace(score=ops.expand_dims(scores[:, :used_count], -1))


def _transpose(values: Tensor) -> Tensor:
    return ops.swapaxes(values, 1, 2)


def _pad_rows(values: Tensor, row_count: int) -> Tensor:
    """Pad the second axis with zeros to the static size `row_count`."""
    batch_size, count, *_ = ops.shape(values)
    padded = ops.pad(values, [(0, 0), (0, row_count - count), *[(0, 0)] * (len(values.shape) - 2)])
    return ops.reshape(padded, (batch_size, row_count, *values.shape[2:]))
