"""Plots of inputs and of the decoder's reconstructions."""

from typing import Any

import keras
import numpy as np
from matplotlib.colors import to_rgba_array

from keras_capsnet import explain
from keras_capsnet.explain.adapter import adapt_model
from keras_capsnet.plots.drawing import (
    BLUE,
    MAX_CAPTION_LENGTH,
    ORANGE,
    SKY,
    Figure,
    create_panel_grid,
    format_label,
    plot_input,
)
from keras_capsnet.preprocessing import scale_to_unit
from keras_capsnet.support.errors import UserError


def reconstructions(model: keras.Model, x: Any, count: int = 8) -> Figure:
    """Plot inputs above their reconstructions from the predicted classes.

    Args:
        model: A model with a `ReconstructionDecoder` after its class capsules.
        x: A batch of inputs, of shape (N, *input_shape).
        count: The number of inputs to plot, from the start of `x`. Defaults to 8.

    Returns:
        A Matplotlib figure.

    Raises:
        ValueError: If the model has no decoder, or `x` does not fit it.
    """
    adapter = adapt_model(model, x)
    adapter.require_decoder()
    x = adapter.validate_inputs(x[:count])
    decoded, scores = adapter.decode(adapter.compute_capsules(x)), adapter.compute_scores(x)
    figure, grid = create_panel_grid(adapter.schema, 2, len(x))
    for index, is_predicted in enumerate(adapter.target.find_predicted(scores)):
        plot_input(grid[0, index], adapter.schema, x[index])
        plot_input(grid[1, index], adapter.schema, decoded[index])
        names = format_label(", ".join(np.array(adapter.class_names)[is_predicted]), MAX_CAPTION_LENGTH)
        score_text = ", ".join(map("{:.2f}".format, scores[index, is_predicted]))
        grid[1, index].set_xlabel(f"{names}\n{score_text}", fontsize=9)
    grid[0, 0].set_ylabel("input")
    grid[1, 0].set_ylabel("decoded")
    return figure


def mistakes(model: keras.Model, x: Any, y: Any, count: int = 8) -> Figure:
    """Plot the most severe misclassifications above their reconstructions as the true and as the predicted class.

    Args:
        model: A model that outputs class scores or class capsules. Without a decoder, each row shows the inputs.
        x: A batch of inputs, of shape (N, *input_shape).
        y: Class indices of shape (N,), or one-hot or multi-hot labels of shape (N, num_classes).
        count: The maximum number of examples to plot. Defaults to 8.

    Returns:
        A Matplotlib figure.

    Raises:
        ValueError: If `x` or `y` does not fit the model, or `count` is not a positive integer.
    """
    adapter = adapt_model(model, x)
    result = explain.mistakes(adapter, x, y, count)
    if not len(result.indices):
        figure = Figure(6, 0.5)
        figure.text(0.5, 0.5, f"No mistakes in these {len(x):,} inputs.", ha="center", va="center")
        return figure
    figure, grid = create_panel_grid(adapter.schema, 3, len(result.indices))
    figure.set_figheight(figure.get_figheight() + 0.3)
    rows = [
        ("input", adapter.validate_inputs(x, check_scale=False)[result.indices], None),
        ("as true", result.as_true, result.true),
        ("as predicted", result.as_predicted, result.predicted),
    ]
    for row_axes, (title, values, classes) in zip(grid, rows, strict=True):
        row_axes[0].set_ylabel(title)
        for index, axes in enumerate(row_axes):
            plot_input(axes, adapter.schema, values[index])
            if classes is not None:
                axes.set_xlabel(format_label(adapter.class_names[classes[index]], MAX_CAPTION_LENGTH), fontsize=9)
    return figure


def separation(model: keras.Model, x: Any, count: int = 8) -> Figure:
    """Plot images above the reconstructions of their two longest capsules, overlaid in two colors.

    Args:
        model: An image model with an `OverlayDecoder`, or with a `CapsuleMask` and a `ReconstructionDecoder`.
        x: A batch of images, of shape (N, height, width, channels).
        count: The number of images to plot, from the start of `x`. Defaults to 8.

    Returns:
        A Matplotlib figure.

    Raises:
        ValueError: If the model lacks those layers, its inputs are not images, or `x` does not fit it.

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules", 2017, section 6.
    """
    adapter = adapt_model(model, x)
    schema = adapter.schema
    if schema.modality != "image":
        raise UserError(f"separation requires image inputs; the model takes {schema}.")
    adapter.require_decoder(per_class=True)
    x = adapter.validate_inputs(x[:count])
    capsules = adapter.compute_capsules(x)
    top_classes = np.argsort(-np.linalg.norm(capsules, axis=-1))[:, :2]
    intensities = [scale_to_unit(schema, adapter.decode(capsules, classes)).mean(axis=-1) for classes in top_classes.T]
    overlays = (np.stack(intensities, axis=-1) @ to_rgba_array([ORANGE, SKY])[:, :3]).clip(0, 1)
    figure, grid = create_panel_grid(schema, 2, len(x))
    for (input_axes, overlay_axes), example, overlay, classes in zip(grid.T, x, overlays, top_classes, strict=True):
        plot_input(input_axes, schema, example)
        overlay_axes.imshow(overlay, interpolation="nearest")
        overlay_axes.set(xticks=[], yticks=[])
        for class_index, color, y_offset in zip(classes, (ORANGE, BLUE), (-0.06, -0.24), strict=True):
            name = format_label(adapter.class_names[class_index], MAX_CAPTION_LENGTH)
            style: dict[str, Any] = {"color": color, "ha": "center", "va": "top", "weight": "bold"}
            overlay_axes.text(0.5, y_offset, name, transform=overlay_axes.transAxes, **style)
    figure.set_figheight(figure.get_figheight() + 0.2)
    grid[0, 0].set_ylabel("input")
    grid[1, 0].set_ylabel("decoded")
    return figure


def pose_sweep(
    model: keras.Model, example: Any, label: int | None = None, steps: int = 7, max_offset: float = 0.25
) -> Figure:
    """Plot a latent traversal of a class capsule, with one column per dimension and one row per offset.

    Args:
        model: A model with a `ReconstructionDecoder` after its class capsules.
        example: One input, with or without a batch axis.
        label: The index of the class whose capsule is perturbed. Defaults to the predicted class.
        steps: The number of offsets per dimension. Defaults to 7.
        max_offset: The offsets are evenly spaced in [-max_offset, max_offset]. Defaults to 0.25.

    Returns:
        A Matplotlib figure.

    Raises:
        ValueError: If the model has no decoder, or `example`, `label`, `steps` or `max_offset` is invalid.

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules", 2017, section 5.1.
    """
    adapter = adapt_model(model, example)
    sweep = explain.pose_sweep(adapter, example, label, steps, max_offset)
    figure, grid = create_panel_grid(adapter.schema, steps, len(sweep), panel_width=0.62)
    figure.get_layout_engine().set(w_pad=0.01, h_pad=0.01, wspace=0, hspace=0)  # type: ignore[union-attr, call-arg]
    for dimension, column_axes in enumerate(grid.T):
        for axes, reconstruction in zip(column_axes, sweep[dimension], strict=True):
            plot_input(axes, adapter.schema, reconstruction)
        column_axes[-1].set_xlabel(str(dimension))
    for axes, offset in zip(grid[:, 0], np.linspace(-max_offset, max_offset, steps), strict=True):
        axes.set_ylabel(f"{offset:+.2f}", rotation=0, ha="right", va="center")
    figure.supxlabel("Dimension of the capsule", fontsize=11)
    figure.supylabel("Change", fontsize=11)
    return figure
