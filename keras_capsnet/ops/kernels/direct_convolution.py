"""Direct convolution by blocked im2col: a few patches at a time are gathered in cache and multiplied by the weights."""

import functools
import math
from typing import NamedTuple

import numpy as np

from keras_capsnet.ops.kernels import memory
from keras_capsnet.ops.kernels.cpu import get_lane_count
from keras_capsnet.ops.kernels.jit import jit_kernel
from keras_capsnet.ops.kernels.language import (
    Array,
    IntLike,
    Variable,
    Vector,
    allocate_scratch,
    claim_tasks,
    emit_loop,
    emit_minimum,
    make_constant,
    select_if_greater,
)
from keras_capsnet.ops.kernels.matmul import emit_matmul, get_panel_width
from keras_capsnet.ops.kernels.thread_pool import thread_count
from keras_capsnet.ops.kernels.windows import apply_epilogue, flatten_window_indices, gather_rows, scatter_add_rows

_PATCHES_PER_BLOCK = 48


class DirectConvolution(NamedTuple):
    """The static configuration of a convolution. `filter_count` must be a multiple of the panel width."""

    input_grid: tuple[int, ...]
    output_grid: tuple[int, ...]
    kernel_size: tuple[int, ...]
    strides: tuple[int, ...]
    leading_padding: tuple[int, ...]  # zeros before each axis
    channel_count: int
    filter_count: int
    use_relu: bool

    @property
    def patch_size(self) -> int:
        return math.prod(self.kernel_size) * self.channel_count

    def run_forward(self, inputs: np.ndarray, weights: np.ndarray, bias: np.ndarray | None = None) -> list[np.ndarray]:
        """Return `[outputs]`, of shape (batch, *output_grid, filter)."""
        outputs = memory.allocate_array(len(inputs), *self.output_grid, self.filter_count)
        patch_count = len(inputs) * math.prod(self.output_grid)
        packed_weights = _pack_panels(weights.reshape(self.patch_size, -1))
        _convolve_patches(self, patch_count, inputs, compute_patch_indices(self), packed_weights, bias, outputs)
        return [outputs]

    def run_backward(
        self,
        inputs: np.ndarray,
        weights: np.ndarray,
        outputs: np.ndarray,
        upstream: np.ndarray,
        needs_input_gradient: bool = True,
    ) -> list[np.ndarray]:
        """Return the gradients of the inputs (empty unless `needs_input_gradient`), the weights and the bias."""
        shard_count, panel_width = max(min(len(inputs), 2 * thread_count.get()), 1), get_panel_width()
        shard_sums = memory.allocate_array(
            shard_count, self.filter_count // panel_width, self.patch_size + 1, panel_width
        )
        input_gradient = memory.allocate_array(*inputs.shape) if needs_input_gradient else None
        transposed_weights = _pack_panels(weights.reshape(self.patch_size, -1).T) if needs_input_gradient else None
        _backpropagate_patches(
            self,
            len(inputs),
            shard_count,
            inputs,
            compute_patch_indices(self),
            transposed_weights,
            outputs,
            upstream,
            input_gradient,
            shard_sums,
        )
        sums = shard_sums.sum(axis=0).swapaxes(0, 1).reshape(-1, self.filter_count)
        input_gradient = memory.allocate_array(0) if input_gradient is None else input_gradient
        return [input_gradient, sums[:-1].reshape(weights.shape), sums[-1]]


@functools.lru_cache(64)
def compute_patch_indices(config: DirectConvolution) -> np.ndarray:
    """Return the indices (output position, tap) into the flattened input grid, with -1 for padding."""
    axes = zip(config.output_grid, config.kernel_size, config.strides, config.leading_padding, strict=True)
    coordinates = [
        np.arange(output_size)[:, None] * stride + np.arange(tap_count) - padding
        for output_size, tap_count, stride, padding in axes
    ]
    return flatten_window_indices(config.input_grid, coordinates)


def _pack_panels(matrix: np.ndarray) -> np.ndarray:
    """Repack `matrix` (row, column) as (panel, row, column within the panel), zero-padding the last panel."""
    panel_width = get_panel_width()
    if padding := -matrix.shape[1] % panel_width:
        matrix = np.pad(matrix, [(0, 0), (0, padding)])
    packed = memory.allocate_array(matrix.shape[1] // panel_width, len(matrix), panel_width)
    packed[...] = matrix.reshape(len(matrix), -1, panel_width).swapaxes(0, 1)
    return packed


def _allocate_patches(config: DirectConvolution) -> Array:
    """Return scratch memory for a block of patches. Rows span an odd number of panels to avoid cache set conflicts."""
    panel_width = get_panel_width()
    return allocate_scratch(_PATCHES_PER_BLOCK, (-(-config.patch_size // panel_width) | 1) * panel_width)


def _transfer_patches(
    config: DirectConvolution,
    patches: Array,
    first_patch: IntLike,
    patch_count: IntLike,
    feature_maps: Array,
    patch_indices: Array,
    scatter: bool = False,
) -> None:
    """Gather `patch_count` patches from `feature_maps` (im2col) or, with `scatter`, add them to it (col2im)."""
    position_count, tap_count = math.prod(config.output_grid), math.prod(config.kernel_size)
    feature_maps = feature_maps.reshape(None, math.prod(config.input_grid), config.channel_count)
    for row in emit_loop(patch_count):
        example = feature_maps[(first_patch + row) // position_count]
        indices = patch_indices.reshape(position_count, tap_count)[(first_patch + row) % position_count]
        patch = patches[row].reshape(tap_count, config.channel_count)
        if scatter:
            scatter_add_rows(patch, indices, tap_count, config.channel_count, example)
        else:
            gather_rows(example, indices, tap_count, config.channel_count, patch)


@jit_kernel
def _convolve_patches(
    config: DirectConvolution,
    patch_count: IntLike,
    inputs: Array,
    patch_indices: Array,
    packed_weights: Array,
    bias: Array | None,
    outputs: Array,
) -> None:
    lane_count, panel_width = get_lane_count(), get_panel_width()
    patches, outputs = _allocate_patches(config), outputs.reshape(patch_count, config.filter_count)
    packed_weights = packed_weights.reshape(None, config.patch_size, 2, lane_count)

    def multiply_panel(first_patch: IntLike, row_count: IntLike, panel: IntLike) -> None:
        def store_output(indices: tuple[IntLike, IntLike], value: Vector) -> None:
            column = panel * panel_width + indices[1] * lane_count
            outputs[first_patch + indices[0], column] = apply_epilogue(value, bias, column, config.use_relu)

        emit_matmul(
            (row_count, config.patch_size, 2),
            patches.broadcast_scalar,
            lambda t, j: packed_weights[panel, t, j, 0],
            store_output,
        )

    for (block,) in claim_tasks((patch_count + _PATCHES_PER_BLOCK - 1) // _PATCHES_PER_BLOCK):
        row_count = emit_minimum(patch_count - block * _PATCHES_PER_BLOCK, _PATCHES_PER_BLOCK)
        _transfer_patches(config, patches, block * _PATCHES_PER_BLOCK, row_count, inputs, patch_indices)
        for panel in emit_loop(config.filter_count // panel_width):
            multiply_panel(block * _PATCHES_PER_BLOCK, row_count, panel)


@jit_kernel
def _backpropagate_patches(
    config: DirectConvolution,
    batch_size: IntLike,
    shard_count: IntLike,
    inputs: Array,
    patch_indices: Array,
    transposed_weights: Array | None,
    outputs: Array,
    upstream: Array,
    input_gradient: Array | None,
    shard_sums: Array,
) -> None:
    """Fill `input_gradient`, and each batch shard's `shard_sums`: the weight gradient, then a row for the bias."""
    lane_count, panel_width = get_lane_count(), get_panel_width()
    patch_size, filter_count, position_count = config.patch_size, config.filter_count, math.prod(config.output_grid)
    outputs, upstream = outputs.reshape(None, filter_count), upstream.reshape(None, filter_count)
    patches, gradients = _allocate_patches(config), allocate_scratch(_PATCHES_PER_BLOCK, filter_count + panel_width)

    def accumulate_weight_gradient(row_count: IntLike, panel_sums: Array, panel: IntLike) -> None:
        for j in range(2):
            bias_gradient = Variable(panel_sums[patch_size, j, 0])
            for row in emit_loop(row_count):
                bias_gradient.value += gradients[row, panel * panel_width + j * lane_count]
            panel_sums[patch_size, j, 0] = bias_gradient.value
        emit_matmul(
            (patch_size, row_count, 2),
            lambda i, row: patches.broadcast_scalar(row, i),
            lambda row, j: gradients[row, panel * panel_width + j * lane_count],
            panel_sums.store_vector,
            panel_sums.load_vector,
        )

    def compute_patch_gradient(row_count: IntLike, panel_weights: Array, panel: IntLike) -> None:
        result = patches.slice_from(0, panel * panel_width).reshape(None, patches.shape[1])
        emit_matmul(
            (row_count, filter_count, 2), gradients.broadcast_scalar, panel_weights.load_vector, result.store_vector
        )

    for (shard,) in claim_tasks(shard_count):
        start, stop = shard * batch_size // shard_count, (shard + 1) * batch_size // shard_count
        sums = shard_sums.reshape(shard_count, filter_count // panel_width, patch_size + 1, 2, lane_count)[shard]
        sums.fill_zeros((patch_size + 1) * filter_count)
        if input_gradient:
            example_size = math.prod(config.input_grid) * config.channel_count
            input_gradient.slice_from(start * example_size).fill_zeros((stop - start) * example_size)
        for first_patch in emit_loop(start * position_count, stop * position_count, _PATCHES_PER_BLOCK):
            row_count = emit_minimum(stop * position_count - first_patch, _PATCHES_PER_BLOCK)
            for row in emit_loop(row_count):
                for column in emit_loop(0, filter_count, lane_count):
                    gradient, zero = upstream[first_patch + row, column], make_constant(0)
                    if config.use_relu:
                        gradient = select_if_greater(outputs[first_patch + row, column], zero, gradient, zero)
                    gradients[row, column] = gradient
            _transfer_patches(config, patches, first_patch, row_count, inputs, patch_indices)
            for panel in emit_loop(filter_count // panel_width):
                accumulate_weight_gradient(row_count, sums[panel], panel)
            if input_gradient and transposed_weights:
                weight_panels = transposed_weights.reshape(None, filter_count, 2, lane_count)
                for panel in emit_loop(-(-patch_size // panel_width)):
                    compute_patch_gradient(row_count, weight_panels[panel], panel)
                _transfer_patches(config, patches, first_patch, row_count, input_gradient, patch_indices, scatter=True)
