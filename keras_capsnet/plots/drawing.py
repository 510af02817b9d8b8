"""Shared plotting code: the colors, label formatting, and the rendering of an input of any modality."""

import io

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes

from keras_capsnet.explain import columns
from keras_capsnet.preprocessing import scale_to_unit
from keras_capsnet.schema import InputSchema

# From the colorblind-safe palette of Okabe and Ito.
BLUE, ORANGE, GREEN, SKY = "#0072B2", "#E69F00", "#009E73", "#56B4E9"
LINE_COLORS = (BLUE, ORANGE, GREEN)
DIVERGING_COLORMAP = "PuOr_r"
MAX_CAPTION_LENGTH = 13  # in characters, for a class name below a small panel
_MAX_LABEL_LENGTH = 24
_MAX_LABELED_COLUMNS = 16


class Figure(matplotlib.figure.Figure):
    """A figure that renders in a notebook without being registered with pyplot. Its size is in inches."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__((width, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def format_label(text: str, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Truncate user-provided text, and escape it so that Matplotlib does not parse it as mathtext."""
    return (text if len(text) <= max_length else f"{text[: max_length - 1]}…").replace("$", r"\$")


def select_displayed_values(values: np.ndarray) -> np.ndarray:
    """Return the part of one input that is displayed.

    That is a volume's middle slice, a signal's first three channels, and an image's first channel unless it has three.
    """
    if values.ndim <= 2:
        return values.reshape(len(values), -1)[:, : len(LINE_COLORS)]
    values = values[len(values) // 2] if values.ndim == 4 else values
    return values if values.shape[-1] == 3 else values[..., :1]


def strip_padding(signal: np.ndarray) -> np.ndarray:
    """Return `signal` (steps, channels) without its trailing all-zero steps."""
    return signal[: np.flatnonzero(signal.any(axis=1)).max(initial=0) + 1]


def plot_input(axes: Axes, schema: InputSchema, values: np.ndarray) -> None:
    """Plot one input or reconstruction that is on the model's input scale. A table row has one bar per column."""
    values = np.reshape(values, schema.shape)
    if schema.modality == "table":
        _plot_row(axes, schema, values)
    elif schema.modality == "signal":
        values = select_displayed_values(scale_to_unit(schema, strip_padding(values) if schema.padded else values))
        axes.set_prop_cycle(color=LINE_COLORS)
        axes.plot(values, linewidth=1)
        axes.set(xlim=(0, max(schema.shape[0] - 1, 1)), ylim=(min(values.min(), 0) - 0.05, max(values.max(), 1) + 0.05))
    else:
        pixels = select_displayed_values(scale_to_unit(schema, values))
        axes.imshow(pixels.clip(0, 1), "gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set(xticks=[], yticks=[])


def _plot_row(axes: Axes, schema: InputSchema, row: np.ndarray) -> None:
    """Plot a bar for each number, up to 3 standard deviations. In a narrow table, label the other cells."""
    axes.bar(range(len(row)), columns.compute_z_scores(schema, row) / 6, bottom=0.5, color=BLUE)
    for index in columns.list_non_numeric_cells(schema, row) if len(row) <= _MAX_LABELED_COLUMNS else ():
        text = format_label(columns.format_cell(schema, index, row[index]), MAX_CAPTION_LENGTH)
        axes.text(index, 0.5, text, rotation=90, ha="center", va="center", fontsize=6, clip_on=True)
    axes.set(xlim=(-0.5, len(row) - 0.5), ylim=(-0.05, 1.05))


def create_panel_grid(
    schema: InputSchema, row_count: int, column_count: int, panel_width: float = 1.15
) -> tuple[Figure, np.ndarray]:
    """Return a figure and its 2D array of axes, each with the aspect ratio of an input."""
    grid = schema.grid
    aspect_ratio = 0.7 if len(grid) < 2 else float(np.clip(grid[-2] / grid[-1], 0.4, 1.6))
    figure = Figure(0.9 + panel_width * column_count, 0.5 + (panel_width * aspect_ratio + 0.1) * row_count)
    return figure, figure.subplots(row_count, column_count, squeeze=False)
