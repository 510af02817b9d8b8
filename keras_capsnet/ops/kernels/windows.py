"""Building blocks of the convolutions: window index tables, gather and scatter, and the bias and ReLU epilogue."""

import math
from collections.abc import Sequence

import numpy as np

from keras_capsnet.ops.kernels.cpu import get_lane_count
from keras_capsnet.ops.kernels.language import (
    Array,
    IntLike,
    Vector,
    emit_chunked_loop,
    emit_if_less,
    emit_loop,
    emit_maximum,
    make_constant,
)


def flatten_window_indices(grid_shape: Sequence[int], coordinates: Sequence[np.ndarray]) -> np.ndarray:
    """Convert per-axis `coordinates` (window, offset) to indices (window, offset) into the flattened grid.

    The index of a coordinate outside `grid_shape` is -1.
    """
    indices = np.zeros((1, 1), "int32")
    for size, axis_coordinates in zip(grid_shape, coordinates, strict=True):
        outer, inner = indices[:, None, :, None], axis_coordinates[:, None, :].astype("int32")
        indices = np.where((outer < 0) | (inner < 0) | (inner >= size), -1, outer * size + inner)
        indices = indices.reshape(math.prod(indices.shape[:2]), -1)
    return np.ascontiguousarray(indices)


def gather_rows(source: Array, indices: Array, row_count: int, channel_count: int, destination: Array) -> None:
    """Copy `source[indices[row], :channel_count]` to `destination[row]` for each row. An index of -1 gives zeros."""
    for row in emit_loop(row_count):
        index = indices.load_integer(row)
        for _ in emit_if_less(index, 0):
            destination[row].fill_zeros(channel_count)
        for _ in emit_if_less(-1, index):
            for channel, width in emit_chunked_loop(channel_count, get_lane_count()):
                destination[row, channel] = source.load_lanes(width, index, channel)


def scatter_add_rows(source: Array, indices: Array, row_count: int, channel_count: int, destination: Array) -> None:
    """Add `source[row, :channel_count]` to `destination[indices[row]]`. This is the transpose of `gather_rows`."""
    for row in emit_loop(row_count):
        index = indices.load_integer(row)
        for _ in emit_if_less(-1, index):
            for channel, width in emit_chunked_loop(channel_count, get_lane_count()):
                previous = destination.load_lanes(width, index, channel)
                destination[index, channel] = previous + source.load_lanes(width, row, channel)


def apply_epilogue(value: Vector, bias: Array | None, channel: IntLike, use_relu: bool) -> Vector:
    """Add `bias[channel]` to `value` if there is a bias, then apply a ReLU if `use_relu`."""
    value = value + bias[channel] if bias else value
    return emit_maximum(value, make_constant(0)) if use_relu else value
