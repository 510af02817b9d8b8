"""Plots of predicted poses, and of the response of a capsule to transformations of its input."""

import math
from typing import Any

import keras
import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes

from keras_capsnet import explain
from keras_capsnet.explain.adapter import adapt_model
from keras_capsnet.explain.part_votes import AGREEMENT_THRESHOLD, compute_poses, select_salient_parts
from keras_capsnet.plots.drawing import BLUE, GREEN, ORANGE, SKY, Figure, create_panel_grid, format_label, plot_input

TRANSFORMATION_LABELS = {"shift": "Shift, in positions", "scale": "Scale", "rotation": "Rotation, in degrees"}
_MAX_COLUMNS = 6


def pose(model: keras.Model, x: Any, labels: Any = None, count: int = 6, parts: bool = True) -> Figure:
    """Plot images with the predicted center and angle of a class.

    A green arrow starts at the center, and points up if the object has the most common orientation of its class in the
    training data. The caption of a calibrated model gives the angle with its `angle_error`.

    Args:
        model: A `CapsNet` with `preset="pose"`, or a model with `TurningCapsules` and `CapsuleAngle` layers.
        x: A batch of images, of shape (N, height, width, channels).
        labels: The class for each image, as class indices or one-hot labels. Defaults to the predicted classes.
        count: The number of images to plot, from the start of `x`. Defaults to 6.
        parts: Whether to plot an arrow from each salient child capsule to the center that it votes for: blue for an
            inlier and orange for an outlier. Defaults to True.

    Returns:
        A Matplotlib figure.

    Raises:
        ValueError: If the model lacks one of those layers, or `x` or `labels` does not fit it.
    """
    adapter = adapt_model(model, x)
    x = adapter.validate_inputs(x[:count])
    classes = adapter.resolve_classes(x, None if labels is None else labels[:count])
    poses = compute_poses(adapter, x, classes)
    row_count, column_count = math.ceil(len(x) / _MAX_COLUMNS), min(len(x), _MAX_COLUMNS)
    figure, grid = create_panel_grid(adapter.schema, row_count, column_count, panel_width=1.9)
    figure.set_figheight(figure.get_figheight() + 0.3 * len(grid))
    for axes in grid.flat[len(x) :]:
        axes.set_visible(False)
    for index, (axes, class_index) in enumerate(zip(grid.flat, classes, strict=False)):
        plot_input(axes, adapter.schema, x[index])
        axes.autoscale(False)
        for child in select_salient_parts(adapter.schema, poses.parts, index, x[index]) if parts else ():
            color = SKY if poses.parts.agreements[index, child] > AGREEMENT_THRESHOLD else ORANGE
            _plot_arrow(axes, poses.parts.positions[child], poses.parts.predicted_centers[index, child], color, 1.3)
        angle, center, score = poses.angles[index], poses.centers[index], poses.scores[index]
        if angle_text := poses.format_angle(index):
            direction = -np.array([np.sin(np.radians(angle)), np.cos(np.radians(angle))])
            _plot_arrow(axes, center, center + 0.4 * min(adapter.schema.grid) * direction, GREEN, 3)
        axes.plot(*center - 0.5, "o", color=GREEN, markeredgecolor="white", zorder=5)
        name = format_label(adapter.class_names[class_index], 16)
        axes.set_xlabel(f"{name}, {angle_text or 'no angle'}\nlength {score:.2f}", fontsize=10)
    return figure


def _plot_arrow(axes: Axes, start: np.ndarray, end: np.ndarray, color: str, width: float) -> None:
    """The points are offset by 0.5, because Matplotlib's origin is the center of the first pixel."""
    outline = [patheffects.withStroke(linewidth=width + 1.2, foreground="black")]
    style = {"arrowstyle": "-|>", "color": color, "lw": width, "shrinkA": 0, "shrinkB": 0, "path_effects": outline}
    arrow = axes.annotate("", tuple(end - 0.5), tuple(start - 0.5), arrowprops=style, annotation_clip=False)
    arrow.set_in_layout(False)
    arrow.arrow_patch.set_clip_box(axes.bbox)  # type: ignore[union-attr]


def equivariance(model: keras.Model, x: Any) -> Figure:
    """Plot the length and the change of direction of the predicted class's capsule under shifts, scaling and rotation.

    Each curve is the median over the inputs, with the interquartile range.

    Args:
        model: A model with class capsules, whose inputs are signals, images or volumes.
        x: A batch of inputs, of shape (N, *input_shape).

    Returns:
        A Matplotlib figure.

    Raises:
        ValueError: If the model has no class capsules, its inputs are table rows or token IDs, or `x` is invalid.
    """
    responses = explain.equivariance(model, x)
    figure = Figure(0.5 + 3.3 * len(responses), 4.4)
    grid = figure.subplots(2, len(responses), sharex="col", sharey="row")
    for column_axes, (name, (amounts, *curves)) in zip(grid.T, responses.items(), strict=True):
        for axes, curve in zip(column_axes, curves, strict=True):
            lower, median, upper = np.percentile(curve, (25, 50, 75), axis=1)
            axes.fill_between(amounts, lower, upper, color=SKY, alpha=0.4, linewidth=0, label="interquartile range")
            axes.plot(amounts, median, color=BLUE, label="median")
        column_axes[1].set_xlabel(TRANSFORMATION_LABELS[name])
    grid[0, 0].set(ylabel="Length", ylim=(0, 1))
    grid[1, 0].set(ylabel="Angle, in degrees", ylim=(0, None))
    grid[0, 0].legend(frameon=False, loc="lower center")
    return figure
