"""Plots of a regressor's predictions."""

import itertools
from collections.abc import Mapping
from typing import Any

from keras_capsnet.plots.drawing import BLUE, GREEN, ORANGE, SKY, Figure, format_label

_MAX_TARGETS = 4
_MAX_VECTOR_POINTS = 2000  # more are rasterized, which bounds the size of a vector file and loses no outlier


def plot_predicted_against_true(results_by_model: Mapping[str, Any]) -> Figure:
    """Return a scatter plot of each of the first four targets, with a marker for each model's `RegressionResults`."""
    first = next(iter(results_by_model.values()))
    names = first.target.names[:_MAX_TARGETS]
    is_rasterized = len(first.labels) > _MAX_VECTOR_POINTS
    figure = Figure(4.4 * len(names), 4.2)
    for column, (axes, name) in enumerate(zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True)):
        styles = zip(itertools.cycle((BLUE, ORANGE, GREEN, SKY, "black")), itertools.cycle("ox+^"))
        for (model, results), (color, marker) in zip(results_by_model.items(), styles, strict=False):
            points = results.y_true[:, column], results.outputs["value"][:, column]
            axes.plot(*points, marker, color=color, markersize=3, alpha=0.7, label=model, rasterized=is_rasterized)
        axes.axline((first.y_true[0, column],) * 2, slope=1, color="gray", linewidth=0.6, zorder=0)
        axes.set(
            xlabel="True value",
            ylabel="Predicted value",
            title="" if first.target.has_default_names else format_label(name),
        )
        axes.legend(frameon=False, loc="upper left")
    return figure
