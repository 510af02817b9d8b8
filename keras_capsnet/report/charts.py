"""Chart geometry, which the templates render as inline SVG so that its text uses the page's theme and fonts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

LEFT, RIGHT, TOP, BOTTOM = 56, 310, 8, 150  # the edges of the axes in a viewBox of 320 × 190
_MAX_POINTS, _MAX_HISTOGRAM_BINS = 600, 40
_SCATTER_CELL_SIZE = 2  # in viewBox units: half the diameter of a marker
_CHARACTER_WIDTH, _DEFAULT_LABEL_WIDTH = 8, 32  # the default margins fit tick labels of four characters

# "dots" are curves with a marker at each point. In a "scatter" chart, the first series is unconnected markers, and each
# pair of points of another series is a reference line. "estimates" is a scatter chart of a few large markers.
type ChartStyle = Literal["curves", "dots", "bars", "scatter", "estimates"]


class Series(NamedTuple):
    name: str  # empty if the chart has no legend
    x: Any
    y: Any


@dataclass(frozen=True)
class Chart:
    x_label: str
    y_label: str
    x_limits: tuple[float, float]
    y_limits: tuple[float, float]
    series: Sequence[Series]
    style: ChartStyle = "curves"

    @classmethod
    def from_series(
        cls,
        x_label: str,
        y_label: str,
        series: Sequence[Series],
        style: ChartStyle = "curves",
        include_y: Sequence[float] = (),
    ) -> Chart:
        """Create a chart whose limits contain every point, and the y values in `include_y`."""
        x = np.concatenate([np.asarray(line.x, float) for line in series])
        y = np.concatenate([*(np.asarray(line.y, float) for line in series), include_y])
        x_limits, y_limits = _compute_limits(x, 0.5 if style == "bars" else 0), _compute_limits(y, 0)
        return cls(x_label, y_label, x_limits, y_limits, series, style)

    def scale_x(self, values: np.ndarray | float) -> np.ndarray:
        return _to_svg_coordinates(values, self.x_limits, LEFT, RIGHT)

    def scale_y(self, values: np.ndarray | float) -> np.ndarray:
        return _to_svg_coordinates(values, self.y_limits, BOTTOM, TOP)

    @property
    def x_ticks(self) -> list[tuple[float, str]]:
        ticks = [(float(self.scale_x(value)), text) for value, text in _compute_ticks(self.x_limits)]
        is_crowded = len(ticks) > 2 and ticks[1][0] - ticks[0][0] < _measure_labels(ticks) + _CHARACTER_WIDTH
        return ticks[::2] if is_crowded else ticks

    @property
    def y_ticks(self) -> list[tuple[float, str]]:
        return [(float(self.scale_y(value)), text) for value, text in _compute_ticks(self.y_limits)]

    @property
    def extra_margins(self) -> tuple[int, int]:
        """The widths by which the viewBox extends to the left and to the right, so that long tick labels fit."""
        left, right = (max(_measure_labels(ticks) - _DEFAULT_LABEL_WIDTH, 0) for ticks in (self.y_ticks, self.x_ticks))
        return left, right // 2

    @property
    def bar_width(self) -> float:
        return round(0.7 * (RIGHT - LEFT) / np.ptp(self.x_limits), 2)

    @property
    def paths(self) -> list[str]:
        """The SVG path data of each series."""
        if self.style in ("scatter", "estimates"):
            markers, *lines = (np.column_stack([self.scale_x(line.x), self.scale_y(line.y)]) for line in self.series)
            return [
                "".join(f"M{x} {y}h0" for x, y in _drop_overlapping_markers(markers)),
                *("".join("M{} {}L{} {}".format(*ends) for ends in line.reshape(-1, 4)) for line in lines),
            ]
        paths = []
        for line in self.series:
            xs, ys = np.asarray(line.x), np.asarray(line.y)
            indices = _decimate_min_max(ys)
            points = zip(self.scale_x(xs[indices]), self.scale_y(ys[indices]), strict=True)
            if self.style == "bars":
                paths.append("".join(f"M{x} {self.scale_y(0)}V{y}" for x, y in points))
            else:
                coordinates = [f"{x} {y}" for x, y in points]
                # A path of one point is not painted unless it has a segment, and an empty one is invalid with "M".
                paths.append("M" + "L".join(coordinates) + "h0" * (len(coordinates) == 1) if coordinates else "")
        return paths


def _compute_limits(values: np.ndarray, margin: float) -> tuple[float, float]:
    values = values[np.isfinite(values)]
    low, high = values.min(initial=np.inf) - margin, values.max(initial=-np.inf) + margin
    if low < high:
        return float(low), float(high)
    center = float(values.sum() / max(len(values), 1))
    return center - 1, center + 1


def _to_svg_coordinates(
    values: np.ndarray | float, limits: tuple[float, float], start: float, end: float
) -> np.ndarray:
    return np.round(start + (end - start) * (np.asarray(values, float) - limits[0]) / (limits[1] - limits[0]), 1)


def _compute_ticks(limits: tuple[float, float]) -> list[tuple[float, str]]:
    low, high = limits
    values = np.array(MaxNLocator(4, steps=[1, 2, 5, 10], integer=high - low >= 2).tick_values(low, high))
    tolerance = 1e-9 * (high - low)
    values[np.abs(values) < tolerance] = 0
    return [(value, f"{value:.7g}") for value in values if low - tolerance <= value <= high + tolerance]


def _measure_labels(ticks: list[tuple[float, str]]) -> int:
    """Return the approximate width of the longest label, in viewBox units."""
    return _CHARACTER_WIDTH * max((len(text) for _, text in ticks), default=0)


def _drop_overlapping_markers(points: np.ndarray) -> np.ndarray:
    """Keep one of `points` (N, 2) in each grid cell, which bounds the file size and loses no outlier."""
    return points[np.unique(points // _SCATTER_CELL_SIZE, axis=0, return_index=True)[1]]


def _decimate_min_max(values: np.ndarray) -> np.ndarray:
    """Return the indices of the minimum and maximum of each bin of `values`, so that decimation loses no peak."""
    bins = [
        indices for indices in np.array_split(np.flatnonzero(np.isfinite(values)), _MAX_POINTS // 2) if len(indices)
    ]
    extrema = [indices[select(values[indices])] for indices in bins for select in (np.argmin, np.argmax)]
    return np.unique(extrema).astype(int)


def create_histogram(values: np.ndarray, x_label: str, y_label: str) -> Chart:
    counts, edges = np.histogram(values, min(round(2 * np.cbrt(len(values))), _MAX_HISTOGRAM_BINS))
    outline = Series("", np.repeat(edges, 2), np.pad(np.repeat(counts, 2), 1))
    return Chart.from_series(x_label, y_label, [outline], include_y=(2,))  # from 2 on, the ticks are integers


def create_history_charts(history: Mapping[str, Sequence[float]], metric: str, title: str) -> list[Chart]:
    """Return the training curves of `metric`, which is shown as `title`, and of the loss."""
    history, charts = getattr(history, "history", history), []
    titles = {metric: title, "loss": "Loss"}
    for name in (name for name in titles if name in history or f"val_{name}" in history):
        epoch_count = len(history[name if name in history else f"val_{name}"])
        series = [
            Series(split, np.linspace(0, epoch_count, len(history[key]) + 1)[1:], history[key])
            for split, key in (("training", name), ("validation", f"val_{name}"))
            if key in history
        ]
        style: ChartStyle = "dots" if epoch_count < 30 else "curves"
        charts.append(Chart.from_series("Epoch", titles[name], series, style))
    return charts
