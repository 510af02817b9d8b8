"""Plots of a detector's results."""

import itertools
from collections.abc import Mapping
from typing import Any

from keras_capsnet.plots.drawing import LINE_COLORS, Figure


def plot_precision_recall(results_by_model: Mapping[str, Any]) -> Figure:
    """Return the precision-recall curve of each model's `DetectionResults`, over all classes."""
    axes = (figure := Figure(4.4, 4.2)).subplots()
    styles = itertools.cycle(zip(LINE_COLORS, ("-", "--", ":"), strict=True))
    for (model, results), (color, style) in zip(results_by_model.items(), styles, strict=False):
        axes.plot(*results.compute_curve(), style, color=color, label=model)
    axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1.02), ylim=(0, 1.02))
    axes.legend(frameon=False, loc="lower left")
    return figure
