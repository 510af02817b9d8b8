"""Toom-Cook (Winograd) convolution, following a plan from `ops.toom_cook`.

The weights are stored transformed along the first axis only, as `partial_weights` (slab, filter panel, channel, tap,
filter within the panel). A slab is one evaluation point of the first axis. Each task transforms the remaining axes for
one slab and one panel and multiplies immediately, so the fully transformed weights are never materialized.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from keras_capsnet.ops.kernels import memory, small_batch_convolution
from keras_capsnet.ops.kernels.direct_convolution import DirectConvolution
from keras_capsnet.ops.kernels.jit import jit_kernel
from keras_capsnet.ops.kernels.language import (
    Array,
    IntLike,
    allocate_scratch,
    claim_tasks,
    copy_transposed,
    emit_loop,
)
from keras_capsnet.ops.kernels.matmul import emit_matmul, get_panel_width
from keras_capsnet.ops.kernels.separable_transform import emit_separable_transform
from keras_capsnet.ops.kernels.tile_transform import TileTransform
from keras_capsnet.ops.toom_cook import AxisPlan

_MAX_TRANSFORMED_VALUES = 2**24  # a larger batch is processed in chunks


class ToomCookConvolution(NamedTuple):
    """The static configuration of a convolution. Channel and filter counts must be multiples of the panel width."""

    axes: tuple[AxisPlan, ...]
    direct: DirectConvolution  # the same convolution

    @property
    def channel_count(self) -> int:
        return self.direct.channel_count

    @property
    def filter_count(self) -> int:
        return self.direct.filter_count

    @property
    def slab_count(self) -> int:
        return self.axes[0].point_count

    @property
    def slab_matrices(self) -> list[np.ndarray]:
        """The weight transforms (point, tap) of the axes after the first."""
        return [axis.kernel_transform for axis in self.axes[1:]] or [np.eye(1)]

    @property
    def slab_shape(self) -> tuple[int, int]:
        """The total numbers of points and taps of the axes after the first."""
        return math.prod(map(len, self.slab_matrices)), math.prod(matrix.shape[1] for matrix in self.slab_matrices)

    @property
    def partial_weights_shape(self) -> tuple[int, ...]:
        panel_width = get_panel_width()
        return self.slab_count, self.filter_count // panel_width, self.channel_count, self.slab_shape[1], panel_width

    def _is_small_batch(self, batch_size: int) -> bool:
        """Return whether transforming the weights would cost more than it saves."""
        return batch_size * math.prod(self.direct.output_grid) <= small_batch_convolution.MAX_PATCH_COUNT

    def _split_batch(self, batch_size: int) -> list[slice]:
        transform = _build_tile_transforms(self)[0]
        example_size = transform.total_points * transform.tiles_per_example * max(self.channel_count, self.filter_count)
        count = -(-batch_size // max(_MAX_TRANSFORMED_VALUES // example_size, 1))
        return [slice(index * batch_size // count, (index + 1) * batch_size // count) for index in range(count)]

    def _compute_partial_weights(self, weights: np.ndarray) -> np.ndarray:
        partial_weights = memory.allocate_array(*self.partial_weights_shape)
        _transform_first_axis((self, False), weights, partial_weights)
        return partial_weights

    def run_forward(self, inputs: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None) -> list[np.ndarray]:
        """Return the outputs, then two arrays saved for `run_backward`: the transformed inputs and partial weights.

        An array that was not computed for the whole batch is saved as an empty one.
        """
        if self._is_small_batch(len(inputs)):
            outputs = small_batch_convolution.run_forward(self.direct, inputs, weights, bias)
            return [outputs, memory.allocate_array(0), memory.allocate_array(0)]
        input_transform, output_transform = _build_tile_transforms(self)
        chunks, partial_weights = self._split_batch(len(inputs)), self._compute_partial_weights(weights)
        outputs = memory.allocate_array(len(inputs), *output_transform.grid_shape, self.filter_count)
        for chunk in chunks:
            input_values, example_count = input_transform.evaluate_tiles(inputs[chunk]), chunk.stop - chunk.start
            output_values = output_transform.allocate_values(example_count)
            row_count = example_count * input_transform.tiles_per_example
            _multiply_at_points((self, False), row_count, input_values, partial_weights, output_values)
            output_transform.interpolate_tiles(output_values, outputs[chunk], bias, self.direct.use_relu)
            del output_values
        return [outputs, input_values if len(chunks) == 1 else memory.allocate_array(0), partial_weights]

    def run_backward(
        self,
        inputs: np.ndarray,
        weights: np.ndarray,
        outputs: np.ndarray,
        upstream: np.ndarray,
        saved_values: np.ndarray,
        saved_weights: np.ndarray,
    ) -> list[np.ndarray]:
        """Return the gradients of the inputs, the weights and the bias. Empty saved arrays are recomputed."""
        upstream = upstream * (outputs > 0) if self.direct.use_relu else upstream
        bias_gradient = upstream.reshape(-1, self.filter_count).sum(axis=0)
        if self._is_small_batch(len(inputs)):
            return [*small_batch_convolution.run_backward(self.direct, inputs, weights, upstream), bias_gradient]
        input_transform, output_transform = _build_tile_transforms(self)
        partial_weights = saved_weights if saved_weights.size else self._compute_partial_weights(weights)
        input_gradient = memory.allocate_array(*inputs.shape)
        partial_gradient = memory.allocate_array(*partial_weights.shape)
        for chunk in self._split_batch(len(inputs)):
            input_values = saved_values if saved_values.size else input_transform.evaluate_tiles(inputs[chunk])
            upstream_values, example_count = output_transform.evaluate_tiles(upstream[chunk]), chunk.stop - chunk.start
            row_count = example_count * input_transform.tiles_per_example
            _correlate_at_points((self, chunk.start > 0), row_count, input_values, upstream_values, partial_gradient)
            del input_values
            gradient_values = input_transform.allocate_values(example_count)
            _multiply_at_points((self, True), row_count, upstream_values, partial_weights, gradient_values)
            input_transform.interpolate_tiles(gradient_values, input_gradient[chunk])
            del upstream_values, gradient_values
        weight_gradient = memory.allocate_array(*weights.shape)
        _transform_first_axis((self, True), weight_gradient, partial_gradient)
        return [input_gradient, weight_gradient, bias_gradient]


@functools.lru_cache(64)
def _build_tile_transforms(convolution: ToomCookConvolution) -> tuple[TileTransform, TileTransform]:
    """Return the transforms of the input grid and the output grid."""
    axes, direct = convolution
    input_axes = [
        (axis.input_transform, axis.input_indices.T - padding)
        for axis, padding in zip(axes, direct.leading_padding, strict=True)
    ]
    output_axes = [
        (axis.output_transform.T, np.arange(axis.tile_count * axis.tile_size).reshape(axis.tile_count, -1))
        for axis in axes
    ]
    return (
        TileTransform(direct.input_grid, direct.channel_count, input_axes),
        TileTransform([axis.output_size for axis in axes], direct.filter_count, output_axes),
    )


def _slice_first_axis(array: Array, *indices: IntLike) -> Array:
    """Return a 2D view whose row i starts at `array[i, *indices]`."""
    return array.slice_from(0, *indices).reshape(None, math.prod(array.shape[1:]))


@jit_kernel
def _transform_first_axis(config: tuple[ToomCookConvolution, bool], weights: Array, partial_weights: Array) -> None:
    """Transform `weights` into `partial_weights` or, if `is_backward`, apply the transpose to their gradients."""
    convolution, is_backward = config
    matrix = convolution.axes[0].kernel_transform
    _, panel_count, channel_count, tap_count, panel_width = convolution.partial_weights_shape
    weights = weights.reshape(None, tap_count, channel_count, panel_count, panel_width)
    partial_weights = partial_weights.reshape(*convolution.partial_weights_shape)

    def transform_fiber(channel: IntLike, panel: IntLike, tap: IntLike) -> None:
        views = _slice_first_axis(weights, tap, channel, panel), _slice_first_axis(partial_weights, panel, channel, tap)
        source, destination = reversed(views) if is_backward else views
        emit_separable_transform([matrix.T if is_backward else matrix], 2, source.load_vector, destination.store_vector)

    for (block,) in claim_tasks(channel_count // 8):
        for panel in emit_loop(panel_count):
            for channel in emit_loop(block * 8, block * 8 + 8):
                for tap in emit_loop(tap_count):
                    transform_fiber(channel, panel, tap)


@jit_kernel
def _multiply_at_points(
    config: tuple[ToomCookConvolution, bool], row_count: IntLike, values: Array, partial_weights: Array, results: Array
) -> None:
    """At each point, multiply `values` by the transformed weights or, if `is_backward`, by their transpose."""
    convolution, is_backward = config
    (point_count, tap_count), panel_width = convolution.slab_shape, get_panel_width()
    value_transform, result_transform = _build_tile_transforms(convolution)[:: -1 if is_backward else 1]
    values = value_transform.reshape_values(values, row_count)
    results = result_transform.reshape_values(results, row_count)
    partial_weights = partial_weights.reshape(*convolution.partial_weights_shape)
    slab_weights = allocate_scratch(point_count, value_transform.channel_count + 1, panel_width)
    transposed_block = allocate_scratch(panel_width, tap_count, panel_width)

    def transform_remaining_axes(source: Array, row: IntLike) -> None:
        destination = _slice_first_axis(slab_weights, row)
        emit_separable_transform(convolution.slab_matrices, 2, source.load_vector, destination.store_vector)

    for slab, panel in claim_tasks(convolution.slab_count, result_transform.channel_count // panel_width):
        if is_backward:
            for filter_panel in emit_loop(convolution.filter_count // panel_width):
                for tap in emit_loop(tap_count):
                    block = partial_weights.slice_from(slab, filter_panel, panel * panel_width, tap)
                    block = block.reshape(None, tap_count * panel_width)
                    copy_transposed(block, panel_width, panel_width, _slice_first_axis(transposed_block, tap))
                for row in emit_loop(panel_width):
                    transform_remaining_axes(transposed_block[row], filter_panel * panel_width + row)
        else:
            for channel in emit_loop(convolution.channel_count):
                transform_remaining_axes(partial_weights[slab, panel, channel], channel)
        for point in emit_loop(point_count):
            result = results.slice_from(slab * point_count + point, 0, panel * panel_width)
            emit_matmul(
                (row_count, value_transform.channel_count, 2),
                values[slab * point_count + point].broadcast_scalar,
                slab_weights[point].load_vector,
                result.reshape(None, results.shape[2]).store_vector,
            )


@jit_kernel
def _correlate_at_points(
    config: tuple[ToomCookConvolution, bool],
    row_count: IntLike,
    input_values: Array,
    upstream_values: Array,
    partial_gradient: Array,
) -> None:
    """Store the gradient of the partial weights or, if `should_accumulate` (chunks after the first), add it."""
    convolution, should_accumulate = config
    point_count, channel_count, panel_width = convolution.slab_shape[0], convolution.channel_count, get_panel_width()
    input_transform, output_transform = _build_tile_transforms(convolution)
    input_values = input_transform.reshape_values(input_values, row_count)
    upstream_values = output_transform.reshape_values(upstream_values, row_count)
    partial_gradient = partial_gradient.reshape(*convolution.partial_weights_shape)
    slab_gradient = allocate_scratch(point_count, channel_count + 1, panel_width)
    matrices = [matrix.T for matrix in convolution.slab_matrices]

    def correlate_point(point: IntLike, panel: IntLike, result: Array) -> None:
        upstream = upstream_values.slice_from(point, 0, panel * panel_width).reshape(None, upstream_values.shape[2])
        emit_matmul(
            (channel_count, row_count, 2),
            lambda channel, row: input_values.broadcast_scalar(point, row, channel),
            upstream.load_vector,
            result.store_vector,
        )

    for slab, panel in claim_tasks(convolution.slab_count, convolution.filter_count // panel_width):
        for point in emit_loop(point_count):
            correlate_point(slab * point_count + point, panel, slab_gradient[point])
        for channel in emit_loop(channel_count):
            source, destination = _slice_first_axis(slab_gradient, channel), partial_gradient[slab, panel, channel]
            store_output = destination.accumulate_vector if should_accumulate else destination.store_vector
            emit_separable_transform(matrices, 2, source.load_vector, store_output)
