"""Plots of routing traces and routing diagnostics."""

from typing import Any

import keras
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator

from keras_capsnet import explain
from keras_capsnet.explain.adapter import adapt_model
from keras_capsnet.plots.drawing import BLUE, DIVERGING_COLORMAP, Figure, format_label, plot_input
from keras_capsnet.support.errors import UserError

_MAX_CLASSES = 10
_MAX_RATIO = 3  # the color scale spans this factor below and above the uniform coupling


def routing(model: keras.Model, example: Any, iteration: int | None = None, label: int | None = None) -> Figure:
    """Plot the routing of one input, with one row per iteration.

    A row shows the input, the votes for the predicted class, and the couplings and capsule lengths of the ten classes
    with the highest scores. The class `label` is always among them.

    Args:
        model: A model whose class capsules come from `RoutedCapsules` or `TurningCapsules`.
        example: One input, with or without a batch axis.
        iteration: The only iteration to plot, counted from 1. Defaults to all iterations.
        label: The index of the true class, which is marked. Defaults to none.

    Returns:
        A Matplotlib figure.

    Raises:
        ValueError: If the model has no such layer, `example` is not one valid input, or `iteration` or `label` is out
            of range.

    References:
        Sabour, Frosst and Hinton, "Dynamic Routing Between Capsules", 2017.
    """
    adapter = adapt_model(model, example)
    example = adapter.validate_example(example)
    trace = explain.routing_trace(adapter, example)
    couplings, lengths = trace.couplings[:, 0], trace.lengths[:, 0]
    if iteration is not None and not 1 <= iteration <= len(lengths):
        raise UserError(f"iteration must be from 1 to {len(lengths)}; received {iteration}.")
    steps = range(len(lengths)) if iteration is None else [iteration - 1]
    classes = np.argsort(-lengths[-1], kind="stable")[:_MAX_CLASSES]
    true_class = None if label is None else adapter.resolve_classes(example, np.ravel(label))[0]
    if true_class is not None and true_class not in classes:
        classes[-1] = true_class
    top_class = classes[0]
    names = [format_label(adapter.class_names[index]) + " (true)" * bool(index == true_class) for index in classes]
    subset_note = f" of {len(classes)} of {adapter.num_classes:,} classes" * (len(classes) < adapter.num_classes)
    points = _project_votes(trace.votes[0, :, top_class], trace.parents[-1, 0, top_class])
    child_order = np.argsort(-couplings[-1, :, top_class], kind="stable")
    ratios = (couplings * adapter.num_classes).clip(1 / _MAX_RATIO, _MAX_RATIO)  # to the uniform coupling
    style = {"cmap": DIVERGING_COLORMAP, "norm": LogNorm(1 / _MAX_RATIO, _MAX_RATIO)}

    figure = Figure(11, 0.3 + 2.4 * len(steps))
    grid = figure.subplots(len(steps), 4, squeeze=False, width_ratios=(1.2, 2.2, 3.2, 1.6))
    for (input_axes, vote_axes, coupling_axes, length_axes), step in zip(grid, steps, strict=True):
        plot_input(input_axes, adapter.schema, example)
        input_axes.set_title(f"Iteration {step + 1}")
        vote_axes.axvline(0, color="0.8", linewidth=1, zorder=0)
        vote_axes.scatter(*points, s=18, c=ratios[step, :, top_class], linewidths=0.3, edgecolors="0.3", **style)
        vote_axes.set(title=f"Votes for {names[0]}", xlabel="Along the final capsule", ylabel="Across it")
        matrix = ratios[step][child_order][:, classes].T
        image = coupling_axes.imshow(matrix, aspect="auto", interpolation="nearest", **style)
        coupling_axes.set_yticks(range(len(classes)), names, fontsize=9)
        coupling_axes.set(title=f"Couplings{subset_note}", xlabel="Children, by final coupling to the first class")
        colorbar = figure.colorbar(image, ax=coupling_axes, pad=0.02, extend="both")
        colorbar.set_ticks([1 / _MAX_RATIO, 1, _MAX_RATIO], labels=[f"÷ {_MAX_RATIO}", "uniform", f"× {_MAX_RATIO}"])
        colorbar.minorticks_off()
        length_axes.barh(range(len(classes)), lengths[step, classes], color=BLUE)
        length_axes.set(title="Class capsules", xlabel="Length", xlim=(0, 1), ylim=coupling_axes.get_ylim(), yticks=[])
    return figure


def _project_votes(votes: np.ndarray, parent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Project `votes` onto the parent's direction, and onto the first singular vector of their residuals."""
    direction = parent / max(np.linalg.norm(parent), 1e-12)
    residuals = votes - np.outer(votes @ direction, direction)
    return votes @ direction, residuals @ np.linalg.svd(residuals, full_matrices=False)[2][0]


def routing_health(model: keras.Model, x: Any) -> Figure:
    """Plot the entropy of the couplings, their variation between inputs, and the fraction of dead capsules.

    Args:
        model: A model whose class capsules come from `RoutedCapsules` or `TurningCapsules`, or a `CapsRegressor`.
        x: A batch of inputs, of shape (N, *input_shape). A few hundred are sufficient.

    Returns:
        A Matplotlib figure.

    Raises:
        ValueError: If the model has no such layer, or `x` is invalid.
    """
    health, figure = explain.routing_health(model, x), Figure(11, 3)
    entropy_axes, variation_axes, length_axes = figure.subplots(1, 3)
    iterations = range(1, len(health.entropy) + 1)
    entropy_axes.plot(iterations, health.entropy, "o-", color=BLUE)
    entropy_axes.set(
        title="Entropy of the couplings", xlabel="Iteration", ylabel="1 is uniform", ylim=(0, 1.05), xticks=iterations
    )
    variation_axes.hist(health.variation, 25, range=(0, max(0.25, health.variation.max())), color=BLUE)
    variation_axes.set(title="Variation between inputs", xlabel="Total variation of the couplings", ylabel="Children")
    length_axes.hist(health.longest_children, 25, range=(0, max(1, health.longest_children.max())), color=BLUE)
    length_axes.set(xlabel="Maximum length of a child", ylabel="Children")
    has_classes = not np.isnan(health.changed_by_uniform)
    parent_name = "classes" if has_classes else "parents"
    length_axes.set_title(f"Dead: {health.dead_children:.0%} of children, {health.dead_classes:.0%} of {parent_name}")
    for axes in (variation_axes, length_axes):
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    if has_classes:
        figure.suptitle(f"Uniform couplings would change {health.changed_by_uniform:.1%} of {len(x):,} predictions")
    return figure
