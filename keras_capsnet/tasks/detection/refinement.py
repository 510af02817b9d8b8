"""Fitting a template to the image: Gauss-Newton on a similarity transform, with a gain and a bias for each channel.

A value of each point has the shape (batch, objects, points), and a color (batch, objects, channels, points).

References:
    Baker and Matthews, "Lucas-Kanade 20 Years On: A Unifying Framework" (2004), for the forward additive algorithm.

    Steger, "Similarity Measures for Occlusion, Clutter, and Illumination Invariant Object Recognition" (2001).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from keras_capsnet.ops import plane
from keras_capsnet.ops.backend import Tensor, gather_rows, wrap_in_tf_function
from keras_capsnet.ops.plane import Complex
from keras_capsnet.tasks.detection.layers import downsample_images
from keras_capsnet.tasks.detection.templates import BLUR_FILTER, FIT_POINT_COUNT, get_points_shape

SCHEDULE = ((3, 4), (5, 3), (4, 1))  # for each level of the pyramid: its iterations, and the stride over the points
OUTLIER_FACTOR = 10.0  # a point whose squared residual is this times the typical one has a quarter of the weight
DAMPING, MIN_VISIBILITY = 0.02, 0.02
# A fit is kept if it moves the template by less than half of its radius, and then explains the edges.
MAX_DISPLACEMENT, MIN_EDGE_AGREEMENT = 0.5, 0.3
MAX_MISFIT = 0.5  # the ratio of squared residuals to squared gradients: the square of a displacement in pixels
PART_TOLERANCE, EDGE_TOLERANCE, NOISE_TOLERANCE = 0.03, 0.5, 6.0


class TemplatePoints(NamedTuple):
    """Points of each object's template, from (batch, objects, values, points) as `get_points_shape` describes."""

    position: Complex
    background_position: Complex
    opacity: Tensor  # with a channel axis of size 1
    color: Tensor
    opacity_gradient: Complex
    color_gradient: Complex

    @staticmethod
    def from_tensor(points: Tensor) -> TemplatePoints:
        size = (points.shape[2] - 5) // 3
        position, background_position = (Complex(points[:, :, index], points[:, :, index + 1]) for index in (0, 2))
        opacity, *opacity_gradient = (points[:, :, start : start + 1] for start in range(5, 5 + 3 * size, size))
        color, *color_gradient = (points[:, :, start + 1 : start + size] for start in range(5, 5 + 3 * size, size))
        return TemplatePoints(
            position, background_position, opacity, color, Complex(*opacity_gradient), Complex(*color_gradient)
        )


class Fit(NamedTuple):
    center: Complex
    transform: Complex
    edge_agreement: Tensor  # (batch, objects, 1): the mean cosine of the expected and the observed gradients
    presence: Tensor  # (batch, objects, parts): from the colors, and without a fit also from the initial presence


def fit_templates(
    frames: Tensor,
    template_points: Tensor,
    factors: tuple[int, ...],
    center: Complex,
    transform: Complex,
    presence: Tensor,
) -> Fit:
    """Refine poses from coarse to fine. Where a template does not fit, its pose is unchanged.

    Args:
        frames: Images (batch, height, width, channels) from 0 to 1.
        template_points: The points of each object's class: (batch, objects, levels, values, points).
        factors: The downsampling factor of each level.
        center: The initial centers (batch, objects, 1), in pixels.
        transform: The initial transforms, likewise.
        presence: How likely each part (batch, objects, parts) is to be visible.
    """
    batch_size, count, part_count = ops.shape(presence)
    first_parts = ops.reshape(ops.arange(batch_size * count, dtype="int32"), (batch_size, count, 1)) * part_count
    pose = initial_pose = _join_pose(center, transform)
    for level, (factor, (iteration_count, stride)) in enumerate(zip(factors, SCHEDULE, strict=True)):
        images, edges = _build_pyramid_level(frames, factor), template_points[:, :, level, :, :FIT_POINT_COUNT:stride]
        part_indices = first_parts + ops.cast(edges[:, :, 4], "int32")
        visibility = gather_rows(ops.reshape(presence, (-1,)), part_indices) ** 2 + MIN_VISIBILITY
        units, iterate = np.array([factor, factor, 1, 1], "float32"), _trace_iteration(frames.shape[-1])
        pose, weights = pose / units, visibility * 0 + 1
        for _ in range(iteration_count):
            pose, weights, gain, bias, variance, misfit = iterate(images, edges, pose, visibility, weights)
        pose = pose * units

    points, (center_step, transform_step) = TemplatePoints.from_tensor(edges), _split_pose(pose - initial_pose)
    displacement = center_step / factor + transform_step * points.position
    extent = transform * (points.position - points.position.sum(1 / edges.shape[-1]))
    is_near = _sum_points(displacement.squared_norm) < MAX_DISPLACEMENT**2 * _sum_points(extent.squared_norm)
    edge_agreement = _compare_edges(images, points, pose / units, gain, bias) * ops.cast(is_near, "float32")
    is_kept = ops.cast((edge_agreement > MIN_EDGE_AGREEMENT) & (misfit < MAX_MISFIT), "float32")
    pose = initial_pose + (pose - initial_pose) * is_kept
    parts = TemplatePoints.from_tensor(template_points[:, :, level, :, FIT_POINT_COUNT:])
    presence = _compare_parts(images, parts, pose / units, gain, bias, variance) * ops.maximum(presence, is_kept)
    return Fit(*_split_pose(pose), edge_agreement, presence)


def _build_pyramid_level(frames: Tensor, factor: int) -> Tensor:
    """Return the frames downsampled and blurred, with at least 2 × 2 pixels. A convolution would be far slower."""
    images, (side, middle, _) = (
        ops.pad(downsample_images(frames, factor, 2), [(0, 0), (1, 1), (1, 1), (0, 0)]),
        BLUR_FILTER.tolist(),
    )
    images = side * (images[:, :-2] + images[:, 2:]) + middle * images[:, 1:-1]
    return side * (images[:, :, :-2] + images[:, :, 2:]) + middle * images[:, :, 1:-1]


def _iterate(images: Tensor, edges: Tensor, pose: Tensor, visibility: Tensor, weights: Tensor) -> list[Tensor]:
    """Take a step of iteratively reweighted least squares. Return the pose, the weights and the fit's statistics."""
    points, (center, transform) = TemplatePoints.from_tensor(edges), _split_pose(pose)
    prior = (
        visibility * points.opacity[:, :, 0] ** 2 * plane.find_inside(images, center + transform * points.position)
        + 1e-9
    )
    values, gradients, _ = _sample_images(images, points, pose)
    fractions = _normalize(prior * weights)
    gain, bias = _fit_lighting(values, points, fractions)
    residuals = values - gain * points.color - bias * points.opacity
    squared_residuals = _average_channels(residuals * residuals) + 1e-6
    # A geometric mean stays near the residuals of the inliers, even if they are only half of the points.
    variance = ops.exp(_sum_points(fractions * ops.log(squared_residuals)))
    weights = 1 / ops.square(1 + squared_residuals / (OUTLIER_FACTOR * variance)) + 1e-9
    fractions = _normalize(prior * weights)
    misfit = variance / (_sum_points(fractions * _average_channels(gradients.squared_norm)) + 1e-12)
    return [pose + _solve_step(gradients, residuals, points.position, fractions), weights, gain, bias, variance, misfit]


@functools.cache
def _trace_iteration(channel_count: int) -> Callable[..., Any]:
    edges_shape, points_shape = (None, None, get_points_shape(channel_count)[1], None), (None, None, None)
    shapes = [(None, None, None, channel_count), edges_shape, (None, None, 4), points_shape, points_shape]
    return wrap_in_tf_function(_iterate, shapes, "float32")


def _sample_images(images: Tensor, points: TemplatePoints, pose: Tensor) -> tuple[Tensor, Complex, Tensor]:
    """Return the image's values without the background's contribution, its gradients, and that background."""
    center, transform = _split_pose(pose)
    values, gradients = plane.interpolate_images(images, center + transform * points.position)
    background = plane.gather_pixels(
        images, plane.compute_pixel_indices(images, center + transform * points.background_position)
    )
    return values - (1 - points.opacity) * background, gradients, background


def _fit_lighting(values: Tensor, points: TemplatePoints, fractions: Tensor) -> tuple[Tensor, Tensor]:
    """Regress `values` on the colors and the opacity. For a part of one color, a ridge penalty draws the gain to 1."""
    color, opacity = (each * _add_channel_axis(fractions) for each in (points.color, points.opacity))
    opacity_square, mixed = _sum_points(opacity * points.opacity) + 1e-9, _sum_points(opacity * points.color)
    opacity_moment = _sum_points(opacity * values)
    covariance = _sum_points(color * values) - mixed * opacity_moment / opacity_square
    variance = _sum_points(color * points.color) - mixed * mixed / opacity_square
    gain = ops.clip((covariance + 1e-3) / (variance + 1e-3), 0.4, 2.5)
    return gain, (opacity_moment - mixed * gain) / opacity_square


def _solve_step(gradients: Complex, residuals: Tensor, position: Complex, weights: Tensor) -> Tensor:
    """Return the change of the pose. LiteRT and ONNX have no solver, so it is by Gauss-Jordan elimination."""
    roots = _add_channel_axis(ops.sqrt(weights))
    gradients = gradients * roots
    rotated = gradients * position.conjugate().map(_add_channel_axis)
    columns = ops.concatenate([gradients.x, gradients.y, rotated.x, rotated.y, residuals * -roots], axis=2)
    batch_size, count, channel_count, point_count = ops.shape(residuals)
    columns, identity = (
        ops.reshape(columns, (batch_size, count, 5, channel_count * point_count)),
        np.eye(4, 5, dtype="float32"),
    )
    system = (columns @ ops.swapaxes(columns, 2, 3))[:, :, :4] * (1 + DAMPING * identity) + 1e-12 * identity
    for index in range(4):
        row = system[:, :, index : index + 1] / system[:, :, index : index + 1, index : index + 1]
        system = system - (system[..., index : index + 1] - identity[:, index : index + 1]) * row
    return system[..., 4]


def _predict_gradients(points: TemplatePoints, gain: Tensor, bias: Tensor, background: Tensor) -> Complex:
    return points.color_gradient * gain + points.opacity_gradient * (bias - background)


def _compare_edges(images: Tensor, points: TemplatePoints, pose: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    """Return the mean cosine of the expected and the observed gradients, which is about 0 for unrelated content."""
    (center, transform), (_, observed, background) = _split_pose(pose), _sample_images(images, points, pose)
    observed, expected = (
        observed * transform.conjugate().map(_add_channel_axis),
        _predict_gradients(points, gain, bias, background),
    )
    norms = _average_channels(observed.squared_norm) * _average_channels(expected.squared_norm)
    cosines = _average_channels(observed.x * expected.x + observed.y * expected.y) / ops.sqrt(norms + 1e-10)
    return ops.mean(cosines * plane.find_inside(images, center + transform * points.position), axis=2, keepdims=True)


def _compare_parts(
    images: Tensor, parts: TemplatePoints, pose: Tensor, gain: Tensor, bias: Tensor, variance: Tensor
) -> Tensor:
    """Return how well each part has its expected color, with a tolerance for noise and for blur at edges."""
    values, _, background = _sample_images(images, parts, pose)
    residuals = (values - gain * parts.color - bias * parts.opacity) * ops.square(parts.opacity)
    tolerance = PART_TOLERANCE**2 * _average_channels(gain * gain) + NOISE_TOLERANCE * ops.minimum(variance, 1e-3)
    tolerance = tolerance + EDGE_TOLERANCE * _average_channels(
        _predict_gradients(parts, gain, bias, background).squared_norm
    )
    return 1 / (1 + ops.square(_average_channels(residuals * residuals) / tolerance))


def _split_pose(pose: Tensor) -> tuple[Complex, Complex]:
    return Complex(pose[..., :1], pose[..., 1:2]), Complex(pose[..., 2:3], pose[..., 3:])


def _join_pose(center: Complex, transform: Complex) -> Tensor:
    return ops.concatenate([center.x, center.y, transform.x, transform.y], axis=-1)


def _sum_points(values: Tensor) -> Tensor:
    return ops.sum(values, axis=-1, keepdims=True)


def _normalize(weights: Tensor) -> Tensor:
    return weights / _sum_points(weights)


def _average_channels(values: Tensor) -> Tensor:
    return ops.mean(values, axis=2)


def _add_channel_axis(values: Tensor) -> Tensor:
    return ops.expand_dims(values, 2)
