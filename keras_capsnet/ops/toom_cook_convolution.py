"""The Toom-Cook (Winograd) convolution in `keras.ops`. It executes a plan from `toom_cook`."""

import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_capsnet.ops.backend import Tensor, get_dtype
from keras_capsnet.ops.sliding_windows import compute_flat_indices, gather_positions, pad_grid
from keras_capsnet.ops.toom_cook import AxisPlan

# A larger transformed kernel is computed one slice at a time, so that each slice is used while it is in the cache.
_MAX_UNSLICED_KERNEL_ELEMENTS = 2**21


def should_slice_kernel(axes: Sequence[AxisPlan], kernel: Tensor) -> bool:
    """Return whether the transformed kernel is too large to compute in one step."""
    point_count = math.prod(axis.point_count for axis in axes)
    return point_count * math.prod(kernel.shape[-2:]) > _MAX_UNSLICED_KERNEL_ELEMENTS


def convolve_toom_cook(
    features: Tensor, kernel: Tensor, axes: Sequence[AxisPlan], leading_padding: Sequence[int]
) -> Tensor:
    """Convolve `features` (*grid, batch, channel), with `leading_padding` zeros before each grid axis.

    Returns a tensor of shape (batch, *output_grid, filter).
    """
    windows = _extract_windows(features, axes, leading_padding)
    channels, filters = kernel.shape[-2:]
    first_axis, *other_axes = axes
    if other_axes and should_slice_kernel(axes, kernel):
        # Each evaluation point of the first axis is an independent convolution over the other axes.
        window_slices = ops.unstack(_apply_transforms([first_axis.input_transform], windows))
        kernel_slices = ops.unstack(_apply_transforms([first_axis.kernel_transform], kernel))
        tile_slices = [
            _compute_tiles(window_slice, kernel_slice, other_axes, channels, filters)
            for window_slice, kernel_slice in zip(window_slices, kernel_slices, strict=True)
        ]
        tiles = _apply_transforms([first_axis.output_transform], ops.stack(tile_slices))
    else:
        tiles = _compute_tiles(windows, kernel, axes, channels, filters)
    return _merge_tiles(tiles, axes, filters)


def _compute_tiles(windows: Tensor, kernel: Tensor, axes: Sequence[AxisPlan], channels: int, filters: int) -> Tensor:
    """Evaluate `windows` and `kernel` at every point, multiply them pointwise, and interpolate the output tiles."""
    point_count = math.prod(axis.point_count for axis in axes)
    windows = _apply_transforms([axis.input_transform for axis in axes], windows)
    windows = ops.reshape(windows, (point_count, -1, channels))
    kernel = _apply_transforms([axis.kernel_transform for axis in axes], kernel)
    kernel = ops.reshape(kernel, (point_count, channels, filters))
    return _apply_transforms([axis.output_transform for axis in axes], windows @ kernel)


def _apply_transforms(matrices: Sequence[np.ndarray], values: Tensor) -> Tensor:
    """Apply one matrix to each leading axis of `values`. Returns (product of the matrices' row counts, -1)."""
    transformed_size = 1
    for matrix in matrices:
        row_count, column_count = matrix.shape
        shape = (column_count, -1) if transformed_size == 1 else (transformed_size, column_count, -1)
        values = ops.reshape(values, shape)
        values = ops.convert_to_tensor(matrix, get_dtype(values)) @ values
        transformed_size *= row_count
    return ops.reshape(values, (transformed_size, -1))


def _extract_windows(features: Tensor, axes: Sequence[AxisPlan], leading_padding: Sequence[int]) -> Tensor:
    """Gather each tile's input window, in the element order of (*window_size, *tile_count, batch, channel)."""
    required_grid = [int(axis.input_indices.max()) + 1 for axis in axes]
    paddings = [
        (before, max(required_size - before - size, 0))
        for before, required_size, size in zip(leading_padding, required_grid, features.shape[:-2], strict=True)
    ]
    features = pad_grid(features, paddings)
    if all(axis.tile_count == 1 for axis in axes) and list(features.shape[:-2]) == required_grid:
        return features
    return gather_positions(features, compute_flat_indices(features.shape[:-2], [axis.input_indices for axis in axes]))


def _merge_tiles(tiles: Tensor, axes: Sequence[AxisPlan], filters: int) -> Tensor:
    """Rearrange the elements of `tiles` from (*tile_size, *tile_count, batch, filter) to (batch, *grid, filter)."""
    rank = len(axes)
    tiles = ops.reshape(tiles, (*(axis.tile_size for axis in axes), *(axis.tile_count for axis in axes), -1, filters))
    grid_permutation = [index for axis in range(rank) for index in (rank + axis, axis)]
    tiles = ops.transpose(tiles, (2 * rank, *grid_permutation, 2 * rank + 1))
    outputs = ops.reshape(tiles, (-1, *(axis.tile_count * axis.tile_size for axis in axes), filters))
    shape = (ops.shape(outputs)[0], *(axis.output_size for axis in axes), filters)
    return outputs if tuple(outputs.shape[1:]) == shape[1:] else ops.slice(outputs, (0,) * len(shape), shape)
