"""The Toom-Cook transform of feature maps, between a grid and its tiles' values at the evaluation points.

Transformed values have the shape (point, row, channel), where a row is one tile of one example. Each tile is
transformed along all axes while it is in cache.
"""

import math
from collections.abc import Sequence

import numpy as np

from keras_capsnet.ops.kernels import memory
from keras_capsnet.ops.kernels.cpu import get_lane_count
from keras_capsnet.ops.kernels.jit import jit_kernel
from keras_capsnet.ops.kernels.language import Array, IntLike, allocate_scratch, claim_tasks, emit_if_less, emit_loop
from keras_capsnet.ops.kernels.matmul import get_panel_width
from keras_capsnet.ops.kernels.separable_transform import ROW_PADDING, emit_separable_transform
from keras_capsnet.ops.kernels.windows import apply_epilogue, flatten_window_indices, gather_rows, scatter_add_rows

_MAX_CHANNELS_PER_TASK = 128


class TileTransform:
    """The tiling of a convolution's input or output grid, and the transform of each tile.

    `axes` holds, for each axis of `grid_shape`, a matrix (point, offset in the tile) and the grid coordinates
    (tile, offset in the tile). Instances are kernel cache keys, and are hashed by identity.
    """

    def __init__(
        self, grid_shape: Sequence[int], channel_count: int, axes: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> None:
        self.grid_shape, self.channel_count, self.matrices, coordinates = tuple(grid_shape), channel_count, [], []
        for size, (matrix, axis_coordinates) in zip(grid_shape, axes, strict=True):
            # An offset that falls in the padding of every tile is dropped.
            is_used = ((axis_coordinates >= 0) & (axis_coordinates < size)).any(axis=0)
            self.matrices.append(matrix[:, is_used])
            coordinates.append(axis_coordinates[:, is_used])
        self.tile_indices = flatten_window_indices(grid_shape, coordinates)
        self.tiles_per_example, self.positions_per_tile = self.tile_indices.shape
        self.total_points = math.prod(map(len, self.matrices))
        covered_indices = np.sort(self.tile_indices[self.tile_indices >= 0])
        self.is_partition = np.array_equal(covered_indices, np.arange(math.prod(grid_shape)))
        chunk_sizes = range(get_panel_width(), _MAX_CHANNELS_PER_TASK + 1, get_panel_width())
        self.chunk_size = max(size for size in chunk_sizes if channel_count % size == 0)  # channels per task

    def allocate_values(self, batch_size: int) -> np.ndarray:
        """Return an uninitialized array of transformed values, with an odd row count and padded rows."""
        row_count = batch_size * self.tiles_per_example
        return memory.allocate_array(self.total_points, row_count | 1, self.channel_count + ROW_PADDING)

    def reshape_values(self, values: Array, row_count: IntLike) -> Array:
        """Return a symbolic view of `values` in the layout of `allocate_values`."""
        return values.reshape(self.total_points, row_count // 2 * 2 + 1, self.channel_count + ROW_PADDING)

    def evaluate_tiles(self, feature_maps: np.ndarray) -> np.ndarray:
        """Return the transformed values of `feature_maps` (batch, *grid, channel)."""
        values = self.allocate_values(len(feature_maps))
        _evaluate_tiles(self, len(feature_maps), feature_maps, self.tile_indices, values)
        return values

    def interpolate_tiles(
        self, values: np.ndarray, feature_maps: np.ndarray, bias: np.ndarray | None = None, use_relu: bool = False
    ) -> None:
        """Write the transpose of `evaluate_tiles` to `feature_maps`. `bias` and `use_relu` require `is_partition`."""
        _interpolate_tiles((self, use_relu), len(feature_maps), values, self.tile_indices, bias, feature_maps)


@jit_kernel
def _evaluate_tiles(
    transform: TileTransform, batch_size: IntLike, feature_maps: Array, tile_indices: Array, values: Array
) -> None:
    tile_count, tile_size, chunk_size = transform.tiles_per_example, transform.positions_per_tile, transform.chunk_size
    vector_count, buffer = chunk_size // get_lane_count(), allocate_scratch(tile_size, chunk_size + ROW_PADDING)
    feature_maps = feature_maps.reshape(batch_size, math.prod(transform.grid_shape), transform.channel_count)
    values = transform.reshape_values(values, batch_size * tile_count)
    for example, tile, chunk in claim_tasks(batch_size, tile_count, transform.channel_count // chunk_size):
        source = feature_maps.slice_from(example, 0, chunk * chunk_size).reshape(None, transform.channel_count)
        gather_rows(source, tile_indices.slice_from(tile * tile_size), tile_size, chunk_size, buffer)
        destination = values.slice_from(0, example * tile_count + tile, chunk * chunk_size)
        destination = destination.reshape(None, math.prod(values.shape[1:]))
        emit_separable_transform(transform.matrices, vector_count, buffer.load_vector, destination.store_vector)


@jit_kernel
def _interpolate_tiles(
    config: tuple[TileTransform, bool],
    batch_size: IntLike,
    values: Array,
    tile_indices: Array,
    bias: Array | None,
    feature_maps: Array,
) -> None:
    transform, use_relu = config
    tile_count, tile_size, chunk_size = transform.tiles_per_example, transform.positions_per_tile, transform.chunk_size
    vector_count, buffer = chunk_size // get_lane_count(), allocate_scratch(tile_size, chunk_size + ROW_PADDING)
    feature_maps = feature_maps.reshape(batch_size, math.prod(transform.grid_shape), transform.channel_count)
    values = transform.reshape_values(values, batch_size * tile_count)
    matrices = [matrix.T for matrix in transform.matrices]
    for example, chunk in claim_tasks(batch_size, transform.channel_count // chunk_size):
        destination = feature_maps.slice_from(example, 0, chunk * chunk_size).reshape(None, transform.channel_count)
        if not transform.is_partition:
            for position in emit_loop(math.prod(transform.grid_shape)):
                destination[position].fill_zeros(chunk_size)
        for tile in emit_loop(tile_count):
            source = values.slice_from(0, example * tile_count + tile, chunk * chunk_size)
            source = source.reshape(None, math.prod(values.shape[1:]))
            indices = tile_indices.slice_from(tile * tile_size)
            emit_separable_transform(matrices, vector_count, source.load_vector, buffer.store_vector)
            if not transform.is_partition:
                scatter_add_rows(buffer, indices, tile_size, chunk_size, destination)
                continue
            for row in emit_loop(tile_size):
                for _ in emit_if_less(-1, position := indices.load_integer(row)):
                    for column in emit_loop(0, chunk_size, get_lane_count()):
                        value = apply_epilogue(buffer[row, column], bias, chunk * chunk_size + column, use_relu)
                        destination[position, column] = value
