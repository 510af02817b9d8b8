"""Plots of attribution maps, overlaid on their inputs."""

from typing import Any

import keras
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from keras_capsnet import explain
from keras_capsnet.explain.adapter import adapt_model
from keras_capsnet.explain.anomalies import diagnose, format_familiarity, normalize_anomaly_map
from keras_capsnet.explain.occlusion import normalize_evidence
from keras_capsnet.plots.drawing import (
    DIVERGING_COLORMAP,
    MAX_CAPTION_LENGTH,
    Figure,
    create_panel_grid,
    format_label,
    plot_input,
    select_displayed_values,
)
from keras_capsnet.schema import InputSchema


def evidence(model: keras.Model, x: Any, labels: Any = None, count: int = 8) -> Figure:
    """Plot inputs above their occlusion sensitivity maps. Each is scaled to its peak, or to 5% of the score if more.

    Args:
        model: A model that outputs class scores or class capsules.
        x: A batch of inputs, of shape (N, *input_shape).
        labels: The class to explain for each input, as class indices or one-hot labels. Defaults to the predicted
            classes.
        count: The number of inputs to plot, from the start of `x`. Defaults to 8.

    Returns:
        A Matplotlib figure.

    Raises:
        ValueError: If `x` or `labels` does not fit the model.

    References:
        Zeiler and Fergus, "Visualizing and Understanding Convolutional Networks", 2014.
    """
    adapter = adapt_model(model, x)
    x = adapter.validate_inputs(x[:count])
    classes = adapter.resolve_classes(x, None if labels is None else labels[:count])
    captions = [format_label(adapter.class_names[index], MAX_CAPTION_LENGTH) for index in classes]
    scores = adapter.compute_scores(x)[np.arange(len(x)), classes]
    maps = list(map(normalize_evidence, explain.evidence(adapter, x, classes), scores, strict=True))
    return _plot_maps(adapter.schema, x, maps, captions, "evidence", ["against", "0", "for"])


def out_of_place(model: keras.Model, x: Any, count: int = 8) -> Figure:
    """Plot inputs above their anomaly maps, and name each cause. A map whose peak is below 2 stays faint.

    Args:
        model: A `CapsNet` or `ConvNet` on which `calibrate` has been called.
        x: A batch of inputs, of shape (N, *input_shape). Its value range is not checked.
        count: The number of inputs to plot, from the start of `x`. Defaults to 8.

    Returns:
        A Matplotlib figure.

    Raises:
        ValueError: If the model is not calibrated, or `x` does not fit it.
    """
    adapter = adapt_model(model, x)
    x = adapter.validate_inputs(x[:count], check_scale=False)
    diagnoses = diagnose(adapter, x)
    captions = [
        f"{'known' if each.before.is_known else 'not known'}\n"
        f"familiarity {format_familiarity(each.before.familiarity)}\n{each.cause or 'nothing stands out'}"
        for each in diagnoses
    ]
    maps = [normalize_anomaly_map(diagnosis.anomaly_map) for diagnosis in diagnoses]
    return _plot_maps(adapter.schema, x, maps, captions, "out of place", ["", "typical", "anomalous"])


def _plot_maps(
    schema: InputSchema, x: np.ndarray, maps: list[np.ndarray], captions: list[str], title: str, tick_labels: list[str]
) -> Figure:
    figure, grid = create_panel_grid(schema, 2, len(x), panel_width=1.3)
    style: dict[str, Any] = {"cmap": DIVERGING_COLORMAP, "norm": Normalize(-1, 1)}
    for (input_axes, map_axes), example, caption, values in zip(grid.T, x, captions, maps, strict=True):
        values = select_displayed_values(values[..., None])[..., 0]
        plot_input(input_axes, schema, example)
        plot_input(map_axes, schema, example)
        if values.ndim == 1:
            extent = (*map_axes.get_xlim(), *map_axes.get_ylim())
            map_axes.imshow(values[None], aspect="auto", extent=extent, alpha=0.7, **style)
        else:
            map_axes.imshow(values, alpha=0.7, **style)
        map_axes.set_xlabel(caption, fontsize=8)
    grid[0, 0].set_ylabel("input")
    grid[1, 0].set_ylabel(title)
    figure.colorbar(ScalarMappable(**style), ax=grid, aspect=15, pad=0.01).set_ticks([-1, 0, 1], labels=tick_labels)
    figure.set_size_inches(figure.get_size_inches() + np.array([0.6, 0.15 * captions[0].count("\n")]))
    return figure
