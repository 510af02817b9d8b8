"""Previews of one input in the report: an image, or a chart of a signal or of a table row."""

import base64
import io
import math
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import to_rgb
from PIL import Image

from keras_capsnet.explain import columns
from keras_capsnet.plots.drawing import ORANGE, SKY, select_displayed_values, strip_padding
from keras_capsnet.preprocessing import scale_to_unit
from keras_capsnet.report.charts import Chart, Series
from keras_capsnet.schema import InputSchema

_MAX_IMAGE_SIDE, _MAX_COLUMNS = 160, 8
_MIN_VISIBLE_ATTRIBUTION = 0.1


@dataclass(frozen=True)
class Preview:
    data_url: str | None  # of the image, or of the heatmap strip behind a chart
    chart: Chart | None = None
    columns: tuple[tuple[str, str, float], ...] = ()  # a table's top columns, as (name, formatted value, attribution)
    peak_location: str = ""  # a description of where the attribution is highest; empty if it is negligible
    cells: tuple[tuple[str, str], ...] = ()  # the (name, formatted value) of the cells that a row's chart cannot show


def create_preview(schema: InputSchema, example: np.ndarray, attribution: np.ndarray | None = None) -> Preview:
    """Return the preview of `example`, overlaid with `attribution` (*grid): orange if positive and blue if negative.

    The attribution is not rescaled: a magnitude of 1 or more has full intensity.
    """
    if schema.modality == "table":
        return _create_row_preview(schema, example, attribution)
    overlay, peak_location = None, ""
    if attribution is not None:
        peak_location = _describe_peak(schema, attribution)
        if schema.modality == "volume":
            peak_index = int(np.unravel_index(attribution.argmax(), attribution.shape)[0])
            slices = slice(peak_index, peak_index + 1) if peak_location else slice(None)
            example, attribution = example[slices], attribution[slices]
        overlay = _to_rgba(select_displayed_values(attribution[..., None]))
    if len(schema.grid) < 2:
        chart = create_input_chart(schema, example)
        data_url = None if overlay is None else _encode_data_url(overlay[None, : len(chart.series[0].x)])
        return Preview(data_url, chart, peak_location=peak_location)
    pixels = select_displayed_values(scale_to_unit(schema, example)).clip(0, 1) * np.ones(3)
    if overlay is not None:
        color, alpha = overlay[..., :3], overlay[..., 3:]
        pixels = (0.15 + 0.6 * pixels) * (1 - alpha) + color * alpha
    return Preview(_encode_data_url(pixels), peak_location=peak_location)


def _create_row_preview(schema: InputSchema, row: np.ndarray, attribution: np.ndarray | None) -> Preview:
    def describe_cell(index: int) -> tuple[str, str]:
        return get_column_name(schema, index), columns.format_cell(schema, index, row[index])

    if attribution is None:
        cells = tuple(map(describe_cell, columns.list_non_numeric_cells(schema, row)))
        return Preview(None, create_input_chart(schema, row), cells=cells)
    indices = np.argsort(-np.abs(attribution), kind="stable")[:_MAX_COLUMNS]
    top_columns = tuple((*describe_cell(index), np.clip(attribution[index], -1, 1)) for index in indices)
    return Preview(None, columns=top_columns, peak_location=_describe_peak(schema, attribution))


def convert_to_chart_units(schema: InputSchema, values: np.ndarray) -> np.ndarray:
    """Return `values` as z-scores if each column has its own scale. A category or a missing value has no bar."""
    if schema.modality != "table":
        return (values - np.array(schema.means)) / np.array(schema.stds) if schema.means else values
    values = values.astype(float)
    values[columns.list_non_numeric_cells(schema, values)] = np.nan
    return columns.compute_z_scores(schema, values) if schema.means else np.nan_to_num(values)


def create_input_chart(schema: InputSchema, example: np.ndarray, include_y: tuple[float, ...] = ()) -> Chart:
    """Return a line chart of a signal, or a bar chart of a table row."""
    example = strip_padding(example) if schema.padded else example
    values = select_displayed_values(convert_to_chart_units(schema, example))
    y_label, positions = "Standard deviations" if schema.means else "Value", np.arange(len(values))
    if schema.modality == "table":
        return Chart.from_series("Column", y_label, [Series("", positions + 1, values[:, 0])], "bars", (0, *include_y))
    series = [
        Series(get_column_name(schema, index) if schema.shape[1] > 1 else "", positions, channel)
        for index, channel in enumerate(values.T)
    ]
    return Chart.from_series("Step", y_label, series, include_y=include_y)


def get_column_name(schema: InputSchema, index: int) -> str:
    if schema.columns:
        return schema.columns[index]
    return f"{'column' if schema.modality == 'table' else 'channel'} {index + 1}"


def _to_rgba(attribution: np.ndarray) -> np.ndarray:
    """Map (..., 1) to (..., 4)."""
    alpha = 0.75 * np.abs(attribution).clip(0, 1)
    return np.concatenate([np.where(attribution > 0, to_rgb(ORANGE), to_rgb(SKY)), alpha], axis=-1)


def _describe_peak(schema: InputSchema, attribution: np.ndarray) -> str:
    if attribution.max() < _MIN_VISIBLE_ATTRIBUTION:
        return ""
    peaks = np.argwhere(attribution == attribution.max())
    peak = peaks[len(peaks) // 2]
    if len(schema.grid) < 2:
        return f"around step {peak[0]:,}" if schema.grid else f"on {get_column_name(schema, int(peak[0]))}"
    row, column = (3 * index // size for index, size in zip(peak[-2:], attribution.shape[-2:], strict=True))
    slice_note = f" of slice {peak[0] + 1}" * (schema.modality == "volume")
    return f"at the {('top', 'middle', 'bottom')[row]}{(' left', '', ' right')[column]}{slice_note}"


def _encode_data_url(pixels: np.ndarray) -> str:
    image = Image.fromarray(np.round(255 * pixels).astype("uint8"))
    image = image.resize([math.ceil(side * min(_MAX_IMAGE_SIDE / max(image.size), 1)) for side in image.size])
    image.save(buffer := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
