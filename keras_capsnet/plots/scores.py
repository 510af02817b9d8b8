"""Plots of metrics: training curves and the confusion matrix."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator

from keras_capsnet.explain.adapter import adapt_model
from keras_capsnet.plots.drawing import BLUE, ORANGE, Figure, format_label

MAX_DISPLAYED_CLASSES = 30


def training_curves(history: keras.callbacks.History | Mapping[str, Sequence[float]]) -> Figure:
    """Plot the training and validation values of the loss and of each metric by epoch.

    Args:
        history: The result of `fit`, its `history` dict, or a run's history.csv as a pandas DataFrame.

    Returns:
        A Matplotlib figure.
    """
    values = getattr(history, "history", history)
    names = [name for name in values if name != "epoch" and not name.startswith("val_")]
    figure = Figure(0.5 + 4 * len(names), 2.8)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for key, label, style, color in ((name, "training", "-", BLUE), (f"val_{name}", "validation", "--", ORANGE)):
            if key in values:
                epochs = np.linspace(0, len(values[name]), len(values[key]) + 1)[1:]
                axes.plot(epochs, values[key], style, color=color, marker="o" if len(epochs) < 30 else "", label=label)
        axes.set(xlabel="Epoch", ylabel=name.capitalize())
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.legend(frameon=False)
    return figure


def select_most_confused(counts: np.ndarray) -> np.ndarray:
    """Return the sorted indices of the `MAX_DISPLAYED_CLASSES` classes with the most errors in a confusion matrix."""
    error_counts = counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal()
    return np.sort(np.argsort(-error_counts, kind="stable")[:MAX_DISPLAYED_CLASSES])


def confusion_matrix(model: keras.Model, x: Any, y: Any) -> Figure:
    """Plot the confusion matrix. If there are more than 30 classes, it shows the 30 with the most errors.

    For a multi-label model, an example counts once for each pair of a true and a predicted class.

    Args:
        model: A model that outputs class scores or class capsules.
        x: A batch of inputs, of shape (N, *input_shape).
        y: Class indices of shape (N,), or one-hot or multi-hot labels of shape (N, num_classes).

    Returns:
        A Matplotlib figure.

    Raises:
        ValueError: If `x` or `y` does not fit the model.
    """
    adapter = adapt_model(model, x)
    x = adapter.validate_inputs(x)
    y = adapter.validate_labels(y, len(x))
    counts, class_sizes = (
        adapter.target.count_pairs(adapter.predict_scores(x), y),
        adapter.target.find_present(y).sum(axis=0),
    )
    classes = select_most_confused(counts)
    fractions = (counts / np.maximum(class_sizes, 1)[:, None])[np.ix_(classes, classes)]
    side = min(3 + 0.3 * len(classes), 9)
    figure = Figure(side + 1, side)
    axes, names = figure.subplots(), [format_label(adapter.class_names[index]) for index in classes]
    image = axes.imshow(fractions, "Blues", PowerNorm(0.5, 0, 1))
    for (row, column), count in np.ndenumerate(counts[np.ix_(classes, classes)]):
        if count:
            color = "white" if fractions[row, column] > 0.35 else "black"
            axes.text(column, row, str(count), ha="center", va="center", fontsize=8, color=color)
    axes.set_xticks(range(len(classes)), names, rotation=90 if max(map(len, names)) > 2 else 0, fontsize=9)
    axes.set_yticks(range(len(classes)), names, fontsize=9)
    axes.set(xlabel="Predicted class", ylabel="True class")
    if len(classes) < adapter.num_classes:
        axes.set_title(f"The {len(classes)} most confused of {adapter.num_classes} classes")
    figure.colorbar(image, shrink=0.7, label="Fraction of the true class")
    return figure
