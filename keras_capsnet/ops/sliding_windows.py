"""Padding and gather indices for the sliding windows of a convolution."""

import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_capsnet.ops.backend import Tensor

type Paddings = Sequence[tuple[int, int]]


def compute_padding(
    grid: Sequence[int], kernel_size: Sequence[int], strides: Sequence[int], padding: str
) -> list[tuple[int, int]]:
    """Return the number of zeros that the `padding` mode adds before and after each grid axis."""
    totals = [
        max(tap_count - 1 - (size - 1) % stride, 0) if padding == "same" else 0
        for size, tap_count, stride in zip(grid, kernel_size, strides, strict=True)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def pad_grid(features: Tensor, paddings: Paddings) -> Tensor:
    """Zero-pad the grid axes of `features` (*grid, batch, channel)."""
    return ops.pad(features, [*paddings, (0, 0), (0, 0)]) if np.any(paddings) else features


def compute_flat_indices(grid: Sequence[int], axis_indices: Sequence[np.ndarray]) -> np.ndarray:
    """Combine one index array (outer, inner) per axis into indices (*outer, *inner) of the flattened grid."""
    flat_indices = np.arange(math.prod(grid), dtype="int32").reshape(grid)
    flat_indices = flat_indices[np.ix_(*(indices.ravel() for indices in axis_indices))]
    flat_indices = flat_indices.reshape([size for indices in axis_indices for size in indices.shape])
    return flat_indices.transpose(*range(0, flat_indices.ndim, 2), *range(1, flat_indices.ndim, 2))


def compute_window_indices(grid: Sequence[int], kernel_size: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """Return the flattened-grid indices (*output_grid, tap) of each window of a convolution with "valid" padding."""
    starts = [
        np.arange(0, size - tap_count + 1, stride)
        for size, tap_count, stride in zip(grid, kernel_size, strides, strict=True)
    ]
    axis_indices = [start[:, None] + np.arange(tap_count) for start, tap_count in zip(starts, kernel_size, strict=True)]
    return compute_flat_indices(grid, axis_indices).reshape(*map(len, starts), -1)


def gather_positions(features: Tensor, flat_indices: np.ndarray) -> Tensor:
    """Gather grid positions from `features` (*grid, batch, channel). Returns (flat_indices.size, batch × channel)."""
    return ops.take(ops.reshape(features, (math.prod(features.shape[:-2]), -1)), flat_indices.ravel(), axis=0)
